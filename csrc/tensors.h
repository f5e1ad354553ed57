// What each step reads of every tensor, without Python's cost for each and without libtorch.
// sgdhess_fused/update/snapshot.py has the same in Python.
//
// Both return new bytes, or None if a tensor is not one that DLPack can describe.
#pragma once

#include <Python.h>

namespace sgdhess {

// Stays equal while `params` and the entries of `state` are the same objects, and those values
// that are under one of `keys`, with their parameters, keep their addresses, dtypes and layouts.
PyObject* snapshot(PyObject* tensor_type, PyObject* params, PyObject* state, PyObject* keys);

// An int64 for each of the list's items, with 0 for None.
PyObject* addresses(PyObject* tensor_type, PyObject* tensors);

}  // namespace sgdhess
