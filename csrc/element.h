// What the update rules do to each element, shared by the CPU and CUDA kernels. The coefficients
// come from scalars.h, and all indexing is left to the caller.
//
// `Io` gives access to one vector of elements at one offset:
//
//   Value                  a vector of Real that supports + − × ÷
//   load(base, wanted)     the stored bits, or zeros without a read if unwanted or past the end
//   store(base, bits)
//   widen(bits), narrow<Stored>(value), sqrt(value), where_equal(a, b, yes, no)
//   random(seed)           a random word for each element
//   round<Stored, draw>(value, words)    like narrow, but stochastic (see rounding.h)
//
// For int8 state, whose format codes.h describes, it also has:
//
//   Scale, load_scale(scales, wanted), decode<Codes>(bits, scale)
//   encode<Codes, draw>(base, scales, value, words)    stores, and returns the value as stored
//
// `Squares` has add(value), which sums squares. `Checksum` has add(io, value), which sums the terms
// of checksum.h.
//
// Loading is separate from widening so that a GPU thread can issue all its loads before it waits.
#pragma once

#include <type_traits>

#include "moment.h"
#include "scalars.h"

namespace sgdhess {

// One vector of weights, with their Kahan compensation if they have one.
template <class T, class Io>
struct Weights {
  using Weight = typename T::Weight;
  using Value = typename Io::Value;
  using Bits = typename Io::template Bits<Weight>;

  Weight* weight;
  Weight* compensation;
  Bits weight_bits;
  Bits compensation_bits;

  SGDHESS_INLINE Weights(const Io& io, const Buffers& b, bool read, bool moved)
      : weight(static_cast<Weight*>(b.weight)),
        compensation(sizeof(Weight) == 2 ? static_cast<Weight*>(b.compensation) : nullptr),
        weight_bits(io.load(weight, read || moved)),
        compensation_bits(io.load(compensation, compensation && moved)) {}

  SGDHESS_INLINE Value value() const { return Io::widen(weight_bits); }

  // Returns the compensation, or zero where adding it would round the weight to another value:
  // there it was left by a weight that has since been overwritten. The factor just below 1 keeps a
  // compensation that was itself rounded up to half a unit in the last place.
  SGDHESS_INLINE Value remainder() const {
    const Value stored = Io::widen(compensation_bits);
    const Value sum = value() + typename T::Real(1 - 0x1p-11) * stored;
    return Io::where_equal(Io::widen(Io::template narrow<Weight>(sum)), value(), stored, Value{});
  }

  // Returns the new weights as they were stored.
  template <class Words>
  SGDHESS_INLINE Value move(const Io& io, Value delta, const Words& random) const {
    if constexpr (T::kRoundsState && sizeof(Weight) == 2) {
      if (!compensation) {
        const Bits rounded = Io::template round<Weight, Draw::weight>(value() + delta, random);
        io.store(weight, rounded);
        return Io::widen(rounded);
      }
    }
    if (compensation) delta = delta + remainder();
    const Bits moved = Io::template narrow<Weight>(value() + delta);
    io.store(weight, moved);
    if (compensation) {
      io.store(compensation, Io::template narrow<Weight>(delta - (Io::widen(moved) - value())));
    }
    return Io::widen(moved);
  }
};

// One vector of the trend, if the parameter has one.
template <class T, class Io>
struct Trend {
  using Value = typename Io::Value;

  Moment<typename T::State, Io> trend;

  SGDHESS_INLINE Trend(const Io& io, const Buffers& b, bool used)
      : trend(io, used ? b.trend : nullptr, b.block_scales, kTrendSlot, used && b.trend) {}

  SGDHESS_INLINE explicit operator bool() const { return trend.base; }

  // Averages the rule's own `change` of the iterate into the trend, and returns the new push.
  template <class Words>
  SGDHESS_INLINE Value push(const Io& io, const Coefficients<typename T::Real>& c, Value change,
                            const Words& random) const {
    // With eps = 0 the change is 0/0 past the end of a tensor, and must not decide a block's scale.
    if constexpr (T::kIsCoded) change = Io::where_equal(change, change, change, Value{});
    const Value averaged = c.trend_coef * trend.value() + c.trend_step_coef * change;
    return c.push_scale * trend.template store<Draw::trend>(io, averaged, random);
  }
};

// The update of SGDHess, NormalizedSGDHess and AdaptiveSGDHess, which differ only in coefficients.
struct MomentumElement {
  template <class T, class Io, class Squares, class Checksum>
  static SGDHESS_INLINE void run(const Io& io, const Buffers& b,
                                 const Coefficients<typename T::Real>& c, Squares& m_squares,
                                 Squares& g_squares, Checksum& checksum) {
    using Grad = typename T::Grad;
    using State = typename T::State;
    using Value = typename Io::Value;
    const auto [updates_momentum, stores, moves_weights] = c.parts;

    const bool reads_hvp = updates_momentum && b.hvp && c.hvp_coef != 0;
    const bool decays = updates_momentum && c.weight_decay != 0;
    // The old look-ahead offset is a multiple of the old direction, so the sweep that overwrites
    // the direction must also subtract the offset.
    const bool undoes_lookahead = updates_momentum && stores && c.last_lookahead_scale != 0;

    const Weights<T, Io> x(io, b, decays, moves_weights || undoes_lookahead);
    const auto g_bits = io.load(static_cast<const Grad*>(b.grad), updates_momentum);
    const auto h_bits = io.load(static_cast<const Grad*>(b.hvp), reads_hvp);
    const Moment<State, Io> momentum(io, b.momentum, b.block_scales, kMomentumSlot, true);
    const Moment<State, Io> second(io, b.second, b.block_scales, kSecondSlot, b.second != nullptr);

    Value m = momentum.value();
    Value direction = b.second ? second.value() : m;
    const Value last_direction = direction;

    if (updates_momentum) {
      Value g = c.inv_scale * Io::widen(g_bits);
      if (c.sums_gradient) g_squares.add(g);
      m = c.momentum_coef * m + c.grad_coef * g;
      if (reads_hvp) m = m + c.hvp_coef * Io::widen(h_bits);
      if (decays) {
        m = m + (c.weight_coef * x.value() + c.decay_hvp_coef * last_direction);
        g = g + c.weight_decay * x.value();
      }
      if (!moves_weights) m_squares.add(m);
      direction = c.direction_grad_coef * g;
    }
    if (!stores) return;

    const auto random = io.random(c.seed);
    if (c.clip != 1) m = c.clip * m;
    if (updates_momentum || c.clip != 1) m = momentum.template store<Draw::momentum>(io, m, random);
    if (b.second) {
      if (moves_weights) direction = direction + c.direction_momentum_coef * m;
      m = second.template store<Draw::second>(io, direction, random);
    }
    if (moves_weights || undoes_lookahead) {
      Value delta = moves_weights ? c.step_size * m : Value{};
      if (undoes_lookahead) delta = delta - c.last_lookahead_scale * last_direction;
      const Value moved = x.move(io, delta, random);
      if (c.takes_checksum) checksum.add(io, moved);
    }
  }
};

// The update of AdamHess. It needs no norm of m, so it has no accumulate or apply sweep.
struct AdamElement {
  template <class T, class Io, class Squares, class Checksum>
  static SGDHESS_INLINE void run(const Io& io, const Buffers& b,
                                 const Coefficients<typename T::Real>& c, Squares& m_squares,
                                 Squares& v_squares, Checksum& checksum) {
    using Grad = typename T::Grad;
    using State = typename T::State;
    using Value = typename Io::Value;

    const bool reads_hvp = b.hvp && c.hvp_coef != 0;

    const Weights<T, Io> x(io, b, false, c.parts.stores);
    const auto g_bits = io.load(static_cast<const Grad*>(b.grad), true);
    const auto h_bits = io.load(static_cast<const Grad*>(b.hvp), reads_hvp);
    const Moment<State, Io> momentum(io, b.momentum, b.block_scales, kMomentumSlot, true);
    const Variance<State, Io> variance(io, b.second, b.block_scales, kSecondSlot, true);
    const Trend<T, Io> trend(io, b, c.parts.stores);

    Value u = c.inv_scale * Io::widen(g_bits);
    if (reads_hvp) u = u + c.hvp_coef * Io::widen(h_bits);
    const Value last_m = momentum.value(), last_v = variance.value();
    Value m = c.momentum_coef * last_m + c.grad_coef * u;
    Value v = c.beta2 * last_v + (c.one_minus_beta2 * u) * u;
    if (!c.parts.stores) {
      m_squares.add(m);
      v_squares.add(v);
      return;
    }

    // This comes first, so that a CPU's divider is busy while the moments are being rounded.
    Value lookahead_offset{};
    if (c.last_lookahead_scale != 0) {
      // Where user code has zeroed v, m/eps would be a huge step that was never taken.
      const Value last_direction =
          Io::where_equal(last_v, Value{}, Value{}, last_m / (Io::sqrt(last_v) + c.last_eps));
      lookahead_offset = c.last_lookahead_scale * last_direction;
    }
    const auto random = io.random(c.seed);
    m = momentum.template store<Draw::momentum>(io, m, random);
    v = variance.template store<Draw::second>(io, v, random);
    const Value direction = m / (Io::sqrt(v) + c.eps);
    Value delta = c.step_size * direction - lookahead_offset;
    const Value iterate = x.value() - lookahead_offset;
    if (trend)
      delta = delta + trend.push(io, c, c.step_scale * direction - c.weight_decay * iterate, random);
    const Value moved = x.move(io, delta - c.weight_decay * iterate, random);
    if (c.takes_checksum) checksum.add(io, moved);
  }
};

// The gradient sweep, which sums the squares of u = g + c·h and of g, and writes nothing.
struct GradientElement {
  template <class T, class Io, class Squares, class Checksum>
  static SGDHESS_INLINE void run(const Io& io, const Buffers& b,
                                 const Coefficients<typename T::Real>& c, Squares& u_squares,
                                 Squares& g_squares, Checksum&) {
    using Grad = typename T::Grad;
    const bool reads_hvp = b.hvp && c.hvp_coef != 0;
    const auto g_bits = io.load(static_cast<const Grad*>(b.grad), true);
    const auto h_bits = io.load(static_cast<const Grad*>(b.hvp), reads_hvp);
    const auto g = c.inv_scale * Io::widen(g_bits);
    if (reads_hvp) {
      g_squares.add(g);
      u_squares.add(g + c.hvp_coef * Io::widen(h_bits));
    } else {
      u_squares.add(g);
    }
  }

  // Without h, u equals g, so `run` took one sum and this copies it into the other.
  template <class Real>
  static SGDHESS_INLINE Sums completed(Sums sums, const Buffers& b, const Coefficients<Real>& c) {
    return b.hvp && c.hvp_coef != 0 ? sums : Sums{sums.momentum, sums.momentum};
  }
};

// The two sweeps that HessianCorrected runs around another optimizer's step. The momentum buffer
// holds d, the change of the iterate in the last step.
struct WrapperElement {
  template <class T, class Io, class Squares, class Checksum>
  static SGDHESS_INLINE void run(const Io& io, const Buffers& b,
                                 const Coefficients<typename T::Real>& c, Squares&, Squares&,
                                 Checksum& checksum) {
    const bool records_step = c.parts.updates_momentum;
    const auto offset_scale = records_step ? c.step_size : -c.last_lookahead_scale;
    const bool moves_weights = offset_scale != 0 || (records_step && b.trend && c.push_scale != 0);

    const Weights<T, Io> x(io, b, records_step, moves_weights);
    const auto earlier_bits = io.load(static_cast<const typename T::Grad*>(b.grad), records_step);
    const Moment<typename T::State, Io> displacement(io, b.momentum, b.block_scales, kMomentumSlot,
                                                     moves_weights && !records_step);
    const Trend<T, Io> trend(io, b, records_step);

    const auto random = io.random(c.seed);
    const auto change = x.value() - Io::widen(earlier_bits);
    const auto d = records_step ? displacement.template store<Draw::momentum>(io, change, random)
                                : displacement.value();
    auto delta = offset_scale * d;
    if (trend) delta = delta + trend.push(io, c, change, random);
    const auto moved = moves_weights ? x.move(io, delta, random) : x.value();
    if (c.takes_checksum) checksum.add(io, moved);
  }
};

// Calls visit(Element{}, Types<...>{}) with the element rule and the types that this sweep needs.
template <class BFloat16, class Float16, class Visitor>
inline void with_kernel(const Step& step, Format format, Visitor&& visit) {
  with_types<BFloat16, Float16>(format, [&](auto types) {
    using T = decltype(types);
    using Grad = typename T::Grad;
    if (step.sweep == Sweep::gradient)
      return visit(GradientElement{}, Types<Grad, Grad, typename T::Real>{});
    using Weight = typename T::Weight;
    if (is_wrapper_sweep(step.sweep)) {  // Its operand always has the weights' dtype.
      return with_storage<BFloat16, Types<Weight, Weight, typename T::Real>>(
          step.storage, [&](auto types) { visit(WrapperElement{}, types); });
    }
    with_storage<BFloat16, T>(step.storage, [&](auto types) {
      step.rule == Rule::adam ? visit(AdamElement{}, types) : visit(MomentumElement{}, types);
    });
  });
}

}  // namespace sgdhess
