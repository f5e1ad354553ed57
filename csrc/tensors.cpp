#include "tensors.h"

#include <dlpack.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace sgdhess {
namespace {

// Reads tensors through DLPack's C exchange API, and appends what it finds to a list of words.
// After one tensor that cannot be read, the result is None.
class Reader {
 public:
  explicit Reader(PyObject* tensor_type) : type_(reinterpret_cast<PyTypeObject*>(tensor_type)) {
    if (PyObject* capsule = PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__")) {
      exchange_ =
          static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule, "dlpack_exchange_api"));
      Py_DECREF(capsule);
    }
    is_complete_ = exchange_ && exchange_->header.version.major == DLPACK_MAJOR_VERSION &&
                   exchange_->dltensor_from_py_object_no_sync;
    words_.reserve(4096);
  }

  bool is_tensor(PyObject* object) const { return PyObject_TypeCheck(object, type_); }

  void give_up() { is_complete_ = false; }

  void add(int64_t word) { words_.push_back(word); }

  void add_identity(PyObject* object) { add(int64_t(reinterpret_cast<intptr_t>(object))); }

  // Returns zero for None, and for a tensor that cannot be read.
  int64_t address_of(PyObject* tensor) {
    DLTensor view;
    return tensor != Py_None && read(tensor, view) ? address(view) : 0;
  }

  void add_layout(PyObject* tensor) {
    DLTensor view;
    if (!read(tensor, view)) return;
    const int64_t dtype = int64_t(view.dtype.lanes) << 16 | view.dtype.bits << 8 | view.dtype.code;
    add(address(view));
    add(int64_t(view.device.device_type) << 32 | dtype);
    add(int64_t(view.device.device_id) << 32 | view.ndim);
    for (int axis = 0; axis < view.ndim; ++axis) {
      add(view.shape[axis]);
      add(view.strides[axis]);
    }
  }

  PyObject* result() const {
    PyErr_Clear();
    if (!is_complete_) Py_RETURN_NONE;
    return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words_.data()),
                                     Py_ssize_t(words_.size() * sizeof(int64_t)));
  }

 private:
  static int64_t address(const DLTensor& view) {
    return int64_t(reinterpret_cast<uintptr_t>(view.data) + view.byte_offset);
  }

  bool read(PyObject* tensor, DLTensor& view) {
    is_complete_ = is_complete_ && is_tensor(tensor) &&
                   exchange_->dltensor_from_py_object_no_sync(tensor, &view) == 0;
    return is_complete_;
  }

  PyTypeObject* type_;
  const DLPackExchangeAPI* exchange_ = nullptr;
  bool is_complete_;
  std::vector<int64_t> words_;
};

}  // namespace

PyObject* snapshot(PyObject* tensor_type, PyObject* params, PyObject* state, PyObject* keys) {
  Reader reader(tensor_type);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(params); ++i)
    reader.add_identity(PyList_GET_ITEM(params, i));
  PyObject *param, *entry, *key, *value;
  // Keys are compared by their hashes, which is faster. A collision would only add to the result.
  std::vector<std::pair<Py_hash_t, bool>> wanted;
  for (Py_ssize_t place = 0; PyDict_Next(keys, &place, &key, &value);)
    wanted.emplace_back(PyObject_Hash(key), value == Py_True);
  for (Py_ssize_t place = 0; PyDict_Next(state, &place, &param, &entry);) {
    if (!reader.is_tensor(param)) continue;
    if (!PyDict_Check(entry)) reader.give_up();
    bool is_held = false;
    for (Py_ssize_t item = 0; PyDict_Next(entry, &item, &key, &value);) {
      if (!PyUnicode_CheckExact(key)) continue;
      const Py_hash_t hash = PyObject_Hash(key);
      const auto found = std::find_if(wanted.begin(), wanted.end(),
                                      [&](const auto& each) { return each.first == hash; });
      if (found == wanted.end()) continue;
      is_held = true;
      reader.add(hash);
      reader.add_identity(value);
      if (found->second && reader.is_tensor(value)) reader.add_layout(value);
    }
    if (!is_held) continue;
    reader.add_identity(param);
    reader.add_layout(param);
  }
  return reader.result();
}

PyObject* addresses(PyObject* tensor_type, PyObject* tensors) {
  Reader reader(tensor_type);
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(tensors); ++i)
    reader.add(reader.address_of(PyList_GET_ITEM(tensors, i)));
  return reader.result();
}

bool bind_operands(PyObject* tensor_type, PyObject* grads, PyObject* hvps,
                   std::vector<Tensor>& tensors) {
  Reader reader(tensor_type);
  bool is_bound = true;
  const auto address_in = [&](PyObject* list, const Tensor& tensor) {
    PyObject* const operand = PyList_GetItem(list, tensor.position);
    const int64_t address = operand && tensor.numel ? reader.address_of(operand) : 0;
    is_bound = is_bound && (address || operand == Py_None || !tensor.numel);
    return reinterpret_cast<const void*>(address);
  };
  for (Tensor& tensor : tensors) {
    tensor.buffers.grad = address_in(grads, tensor);
    tensor.buffers.hvp = address_in(hvps, tensor);
  }
  PyErr_Clear();
  return is_bound;
}

}  // namespace sgdhess
