// Reads the addresses and layouts of many tensors in one call, which every step needs. This avoids
// a Python call for each tensor, and needs no libtorch. The same is written in Python in
// sgdhess_fused/update/: `snapshot` in plan_cache.py, and `addresses` in backends/fused.py.
//
// These two return a new bytes object, or None if DLPack cannot describe one of the tensors.
#pragma once

#include <Python.h>

#include <vector>

#include "layout.h"

namespace sgdhess {

// Returns a fingerprint of an optimizer's tensors. It changes if an item of `params` is replaced, or
// a value that `state` holds under a key of the dict `keys`. It also changes if that value's
// parameter gets another address, dtype or layout, or if the value does and `keys` maps it to True.
PyObject* snapshot(PyObject* tensor_type, PyObject* params, PyObject* state, PyObject* keys);

// Returns the address of each tensor in the list as an int64, and 0 for None.
PyObject* addresses(PyObject* tensor_type, PyObject* tensors);

// Points each record at the g and the h at its position in the two lists. Returns false if one of
// these has no address.
bool bind_operands(PyObject* tensor_type, PyObject* grads, PyObject* hvps,
                   std::vector<Tensor>& tensors);

}  // namespace sgdhess
