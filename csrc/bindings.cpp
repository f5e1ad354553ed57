// The Python module. The kernels take addresses and packed records rather than tensors, so the
// module does not link libtorch and one build works with every torch version.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>

#include "cpu/sweep.h"
#include "tensors.h"
#if defined(SGDHESS_WITH_CUDA)
#include "cuda/sweep.h"
#endif

namespace py = pybind11;
using namespace sgdhess;

namespace {

// Equal to INTERFACE_VERSION in sgdhess_fused/update/backends/extension.py, which says when to
// raise it.
constexpr int kInterfaceVersion = 6;

// A view of a Python buffer as an array of records. It is valid while this object lives.
template <class Record>
struct Records {
  py::buffer_info view;
  const Record* data;
  int64_t count;

  explicit Records(const py::buffer& buffer)
      : view(buffer.request()), data(static_cast<const Record*>(view.ptr)) {
    const int64_t bytes = view.size * view.itemsize;
    count = bytes / int64_t(sizeof(Record));
    if (bytes % sizeof(Record) != 0) {
      throw std::invalid_argument(
          "the extension does not match the package: reinstall sgdhess_fused");
    }
  }
};

py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Checks the plan and points the records at the operands, so that a step needs only one call.
// `unchecked` holds the arguments of `snapshot`, the result that it must have, and the lists of g
// and h. Returns false if the plan is stale, or if an operand has no address.
bool bind(const py::tuple& unchecked, std::vector<Tensor>& tensors) {
  const auto item = [&](int index) { return py::object(unchecked[index]).ptr(); };
  if (!owned(snapshot(item(0), item(1), item(2), item(3))).equal(unchecked[4])) return false;
  return bind_operands(item(0), item(5), item(6), tensors);
}

// Runs a sweep for each of the step records, unless `bind` fails. Returns whether it did.
template <class Run>
bool with_work(const py::buffer& steps, const py::buffer& groups, const py::buffer& tensors,
               const std::optional<py::tuple>& unchecked, Run run) {
  const Records<Step> step_records(steps);
  const Records<Group> group_records(groups);
  const Records<Tensor> tensor_records(tensors);
  std::vector<Tensor> bound(tensor_records.data, tensor_records.data + tensor_records.count);
  if (unchecked && !bind(*unchecked, bound)) return false;
  const py::gil_scoped_release unlocked;
  for (int64_t i = 0; i < step_records.count; ++i)
    run(Work{step_records.data[i], group_records.data, bound.data(), tensor_records.count});
  return true;
}

template <class Run>
void with_displacements(const py::buffer& tensors, uintptr_t factor, bool is_f64,
                        int storage, Run run) {
  const Records<Displacement> records(tensors);
  const py::gil_scoped_release unlocked;
  run(Displacements{records.data, records.count, reinterpret_cast<const double*>(factor), is_f64,
                    Storage(storage)});
}

template <class Run>
void with_offsets(const py::buffer& tensors, uintptr_t checksums, int sign, int format,
                  int storage, Run run) {
  const Records<Offset> records(tensors);
  const py::gil_scoped_release unlocked;
  run(Offsets{records.data, records.count, reinterpret_cast<uint32_t*>(checksums), sign,
              Format(format), Storage(storage)});
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  module.attr("INTERFACE_VERSION") = kInterfaceVersion;
  module.def("snapshot", [](py::handle tensor_type, const py::list& params, const py::dict& state,
                            const py::dict& keys) {
    return owned(snapshot(tensor_type.ptr(), params.ptr(), state.ptr(), keys.ptr()));
  });
  module.def("addresses", [](py::handle tensor_type, const py::list& tensors) {
    return owned(addresses(tensor_type.ptr(), tensors.ptr()));
  });
  module.def("cpu_instruction_sets", cpu_instruction_sets);
  module.def("sweep_cpu", [](const py::buffer& steps, const py::buffer& groups,
                             const py::buffer& tensors, const std::optional<py::tuple>& unchecked,
                             const std::string& instruction_set, int threads) {
    return with_work(steps, groups, tensors, unchecked,
                     [&](const Work& work) { sweep_cpu(work, instruction_set, threads); });
  });
  module.def("displacements_cpu", [](const py::buffer& tensors, uintptr_t factor, bool is_f64,
                                     int storage, const std::string& instruction_set,
                                     int threads) {
    with_displacements(tensors, factor, is_f64, storage, [&](const Displacements& work) {
      displacements_cpu(work, instruction_set, threads);
    });
  });
  module.def("offsets_cpu", [](const py::buffer& tensors, uintptr_t checksums, int sign, int format,
                               int storage, const std::string& instruction_set, int threads) {
    with_offsets(tensors, checksums, sign, format, storage,
                 [&](const Offsets& work) { offsets_cpu(work, instruction_set, threads); });
  });

#if defined(SGDHESS_WITH_CUDA)
  module.def("why_cuda_unavailable", why_cuda_unavailable);
  module.def("cuda_scratch_bytes", [](const py::buffer& tensors) {
    const Records<Tensor> records(tensors);
    return scratch_bytes(records.data, records.count);
  });
  module.def("sweep_cuda", [](const py::buffer& steps, const py::buffer& groups,
                              const py::buffer& tensors, const std::optional<py::tuple>& unchecked,
                              uintptr_t scratch, int device, uintptr_t stream) {
    return with_work(steps, groups, tensors, unchecked, [&](const Work& work) {
      sweep_cuda(work, reinterpret_cast<Scratch*>(scratch), device, reinterpret_cast<void*>(stream));
    });
  });
  module.def("displacements_cuda", [](const py::buffer& tensors, uintptr_t factor, bool is_f64,
                                      int storage, int device, uintptr_t stream) {
    with_displacements(tensors, factor, is_f64, storage, [&](const Displacements& work) {
      displacements_cuda(work, device, reinterpret_cast<void*>(stream));
    });
  });
  module.def("offsets_cuda", [](const py::buffer& tensors, uintptr_t checksums, int sign,
                                int format, int storage, int device, uintptr_t stream) {
    with_offsets(tensors, checksums, sign, format, storage, [&](const Offsets& work) {
      offsets_cuda(work, device, reinterpret_cast<void*>(stream));
    });
  });
#endif
}
