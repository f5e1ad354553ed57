// The sweep that writes factor × d, the scaled last step, into new tensors. The CPU and CUDA
// kernels share it. element.h describes `Io`.
#pragma once

#include "moment.h"

namespace sgdhess {

// One parameter's record, packed by sgdhess_fused/update/displacement.py. Its buffers have the same
// element order.
struct Displacement {
  void* result;
  void* direction;        // for Adam, m
  void* variance;         // Adam's v, or null
  uint8_t* block_scales;  // with int8 state, the direction's first scale; v's follows it
  const double* scale;
  const double* eps;  // null without a variance
  int64_t numel;
};

// The records of parameters that share a dtype, in host memory.
struct Displacements {
  const Displacement* tensors;
  int64_t count;
  const double* factor;
  bool is_f64;  // whether the results are fp64 rather than fp32
  Storage storage;
};

// Calls visit(Types<...>{}). This sweep uses only the members Real and State.
template <class BFloat16, class Visitor>
inline void with_displacement_types(const Displacements& work, Visitor&& visit) {
  if (work.is_f64) with_storage<BFloat16, Types<double, double, double>>(work.storage, visit);
  else with_storage<BFloat16, Types<float, float, float>>(work.storage, visit);
}

template <class T, class Io>
SGDHESS_INLINE void write_displacement(const Io& io, const Displacement& d, typename T::Real scale,
                                       typename T::Real eps) {
  using Real = typename T::Real;
  using State = typename T::State;
  using Value = typename Io::Value;
  const Moment<State, Io> momentum(io, d.direction, d.block_scales, 0, true);
  const Variance<State, Io> variance(io, d.variance, d.block_scales, 1, d.variance != nullptr);
  Value direction = momentum.value();
  if (d.variance) {
    const Value v = variance.value();
    direction = Io::where_equal(v, Value{}, Value{}, direction / (Io::sqrt(v) + eps));
  }
  io.store(static_cast<Real*>(d.result), Io::template narrow<Real>(scale * direction));
}

}  // namespace sgdhess
