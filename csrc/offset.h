// The sweep of eval() and train(), which moves the weights by the look-ahead offset or takes their
// checksum. The CPU and CUDA kernels share it, and it gives the same bits as
// sgdhess_fused/update/offsets.py. element.h describes `Io`.
#pragma once

#include "element.h"

namespace sgdhess {

// One parameter's record, packed by sgdhess_fused/update/offset_sweeps.py. Its buffers have the
// same element order.
struct Offset {
  void* weight;
  void* compensation;
  void* direction;        // for Adam, m
  void* variance;         // Adam's v, or null
  uint8_t* block_scales;  // with int8 state, the direction's first scale; v's follows it
  const ParamScalars* scalars;
  int64_t numel;
};

// The records of parameters that share their dtypes, in host memory.
struct Offsets {
  const Offset* tensors;
  int64_t count;
  uint32_t* checksums;  // null, or a sum for each record, to which the sweep adds the terms
  int64_t sign;         // the multiple of the offset to add; with zero, no weight is written
  Format format;
  Storage storage;
};

// Calls visit(Types<...>{}). This sweep reads no gradient.
template <class BFloat16, class Float16, class Visitor>
inline void with_offset_types(const Offsets& work, Visitor&& visit) {
  with_types<BFloat16, Float16>(work.format, [&](auto types) {
    using Weight = typename decltype(types)::Weight;
    using T = Types<Weight, Weight, typename decltype(types)::Real>;
    with_storage<BFloat16, T>(work.storage, visit);
  });
}

// Adds scale × direction to the weights if `moves` is set, and returns them as they are stored.
template <class T, class Io>
SGDHESS_INLINE typename Io::Value add_offset(const Io& io, const Offset& o, bool moves,
                                             typename T::Real scale, typename T::Real eps) {
  using Real = typename T::Real;
  using State = typename T::State;
  using Weight = typename T::Weight;
  using Value = typename Io::Value;
  // The weights are rounded to nearest even with rounded state, so that round trips never drift.
  const Weights<typename T::template WithState<Real>, Io> x(
      io, {o.weight, nullptr, nullptr, nullptr, nullptr, o.compensation}, true, moves);
  const Moment<State, Io> momentum(io, o.direction, o.block_scales, 0, moves);
  const Variance<State, Io> variance(io, o.variance, o.block_scales, 1, moves && o.variance);
  if (!moves) return x.value();

  Value direction = momentum.value();
  if (o.variance) {
    const Value v = variance.value(), infinity = Value{} + Real(INFINITY);
    direction = direction / Io::where_equal(v, Value{}, infinity, Io::sqrt(v) + eps);
  }
  // After a step that diverged, the offset must not spoil weights that were loaded in eval mode.
  Value offset = scale * direction;
  offset = Io::where_equal(offset - offset, Value{}, offset, Value{});
  if constexpr (sizeof(Weight) == 2) {
    // A weight that holds only the rounded offset was zero, as under a mask, and becomes it again.
    Value rounded = Io::widen(Io::template narrow<Weight>(offset));
    if (o.compensation)
      rounded = rounded + Io::widen(Io::template narrow<Weight>(offset - rounded));
    const Value left = x.value() + Io::widen(x.compensation_bits) + rounded;
    offset = Io::where_equal(left, Value{}, rounded, offset);
  }
  return x.move(io, offset, nullptr);
}

}  // namespace sgdhess
