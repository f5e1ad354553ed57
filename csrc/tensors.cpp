#include "tensors.h"

#include <cstdint>
#include <vector>

namespace sgdhess {
namespace {

// DLTensor and DLPackExchangeAPI, in major version 1 of DLPack's binary interface.
struct View {
  char* data;
  int32_t device_type, device_index, ndim;
  uint32_t dtype;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  void* unused[4];
  int (*view_of)(void* object, View* view);
};

class Reader {
 public:
  explicit Reader(PyObject* tensor_type) : type_(reinterpret_cast<PyTypeObject*>(tensor_type)) {
    if (PyObject* capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__")) {
      exchange_ = static_cast<const Exchange*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
      Py_DECREF(capsule);
    }
    is_whole_ = exchange_ && exchange_->major == 1 && exchange_->view_of;
  }

  bool is_tensor(PyObject* object) const { return PyObject_TypeCheck(object, type_); }

  void give_up() { is_whole_ = false; }

  void add(int64_t word) { words_.push_back(word); }

  void add_identity(PyObject* object) { add(int64_t(reinterpret_cast<intptr_t>(object))); }

  void add_address(PyObject* tensor) {
    if (View view; read(tensor, view)) add(address(view));
  }

  void add_layout(PyObject* tensor) {
    View view;
    if (!read(tensor, view)) return;
    words_.insert(words_.end(), {address(view), int64_t(view.device_type) << 32 | view.dtype,
                                 int64_t(view.device_index) << 32 | view.ndim});
    for (int axis = 0; axis < view.ndim; ++axis) {
      add(view.shape[axis]);
      add(view.strides[axis]);
    }
  }

  PyObject* result() const {
    PyErr_Clear();
    if (!is_whole_) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_.data()),
                                     Py_ssize_t(words_.size() * sizeof(int64_t)));
  }

 private:
  static int64_t address(const View& view) {
    return int64_t(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset);
  }

  bool read(PyObject* tensor, View& view) {
    is_whole_ = is_whole_ && is_tensor(tensor) && exchange_->view_of(tensor, &view) == 0;
    return is_whole_;
  }

  PyTypeObject* type_;
  const Exchange* exchange_ = nullptr;
  bool is_whole_;
  std::vector<int64_t> words_;
};

}  // namespace

PyObject* snapshot(PyObject* tensor_type, PyObject* params, PyObject* state, PyObject* keys) {
  Reader reader(tensor_type);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(params); ++i)
    reader.add_identity(PyList_GET_ITEM(params, i));
  PyObject *param, *entry, *key, *value;
  for (Py_ssize_t place = 0; PyDict_Next(state, &place, &param, &entry);) {
    if (!reader.is_tensor(param)) continue;
    if (!PyDict_Check(entry)) reader.give_up();
    bool is_held = false;
    for (Py_ssize_t item = 0; PyDict_Next(entry, &item, &key, &value);) {
      if (!PyUnicode_CheckExact(key) || PySet_Contains(keys, key) != 1) continue;
      is_held = true;
      reader.add(PyObject_Hash(key));
      reader.add_identity(value);
      if (reader.is_tensor(value)) reader.add_layout(value);
    }
    if (!is_held) continue;
    reader.add_identity(param);
    reader.add_layout(param);
  }
  return reader.result();
}

PyObject* addresses(PyObject* tensor_type, PyObject* tensors) {
  Reader reader(tensor_type);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors); ++i) {
    PyObject* const tensor = PyList_GET_ITEM(tensors, i);
    tensor == Py_None ? reader.add(0) : reader.add_address(tensor);
  }
  return reader.result();
}

}  // namespace sgdhess
