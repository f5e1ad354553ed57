// The element half of the rules, for the CPU and the GPU alike. It knows nothing of indexing.
//
// `Io` is one vector's worth of elements at one offset:
//   Value                 a vector of Real, with + − × ÷
//   load(base, wanted)    the stored bits; zeros, and no access, if not wanted or past the end
//   store(base, bits)
//   widen(bits), narrow<Stored>(value), sqrt(value), where_equal(a, b, yes, no)
// Loads are apart from widening so that a GPU thread has all of them in flight at once.
#pragma once

#include "scalars.h"

namespace sgdhess {

// The weights with their Kahan compensation, if any.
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

  // A remainder that would round the weight to another value was left by one since overwritten.
  // The factor keeps a remainder that was itself rounded up to half of the last place.
  SGDHESS_INLINE Value remainder() const {
    const Value stored = Io::widen(compensation_bits);
    const Value sum = value() + typename T::Real(1 - 0x1p-11) * stored;
    return Io::where_equal(Io::widen(Io::template narrow<Weight>(sum)), value(), stored, Value{});
  }

  SGDHESS_INLINE void move(const Io& io, Value delta) const {
    if (compensation) delta = delta + remainder();
    const Bits moved = Io::template narrow<Weight>(value() + delta);
    io.store(weight, moved);
    if (compensation) {
      io.store(compensation, Io::template narrow<Weight>(delta - (Io::widen(moved) - value())));
    }
  }
};

// SGDHess, NormalizedSGDHess and AdaptiveSGDHess differ only in their coefficients.
template <Sweep sweep>
struct MomentumElement {
  template <class T, class Io, class Squares>
  static SGDHESS_INLINE void run(const Io& io, const Buffers& b,
                                 const Coefficients<typename T::Real>& c, Squares& m_squares,
                                 Squares& g_squares) {
    using Real = typename T::Real;
    using Grad = typename T::Grad;
    using Value = typename Io::Value;
    constexpr bool updates_momentum = sweep != Sweep::apply;
    constexpr bool moves_weights = sweep != Sweep::accumulate && sweep != Sweep::measure;

    Real* const momentum = static_cast<Real*>(b.momentum);
    Real* const stored_direction = static_cast<Real*>(b.second);
    const bool reads_hvp = updates_momentum && b.hvp && c.hvp_coef != 0;
    const bool decays = updates_momentum && c.weight_decay != 0;
    // The last offset lies along the last direction, so the sweep that overwrites that undoes it.
    const bool undoes_lookahead =
        updates_momentum && sweep != Sweep::measure && c.last_lookahead_scale != 0;

    const Weights<T, Io> x(io, b, decays, moves_weights || undoes_lookahead);
    const auto g_bits = io.load(static_cast<const Grad*>(b.grad), updates_momentum);
    const auto h_bits = io.load(static_cast<const Grad*>(b.hvp), reads_hvp);
    const auto m_bits = io.load(momentum, true);
    const auto direction_bits = io.load(stored_direction, stored_direction != nullptr);

    Value m = Io::widen(m_bits);
    Value direction = stored_direction ? Io::widen(direction_bits) : m;
    const Value last_direction = direction;

    if constexpr (updates_momentum) {
      Value g = c.inv_scale * Io::widen(g_bits);
      if (sweep != Sweep::update && c.sums_gradient) g_squares.add(g);
      m = c.momentum_coef * m + c.grad_coef * g;
      if (reads_hvp) m = m + c.hvp_coef * Io::widen(h_bits);
      if (decays) {
        m = m + (c.weight_coef * x.value() + c.decay_hvp_coef * last_direction);
        g = g + c.weight_decay * x.value();
      }
      if constexpr (!moves_weights) m_squares.add(m);
      direction = c.direction_grad_coef * g;
    }

    if constexpr (moves_weights) {
      if constexpr (sweep != Sweep::single) m = c.clip * m;
      direction = stored_direction ? direction + c.direction_momentum_coef * m : m;
      Value delta = c.step_size * direction;
      if (undoes_lookahead) delta = delta - c.last_lookahead_scale * last_direction;
      x.move(io, delta);
    } else if (undoes_lookahead) {
      x.move(io, -c.last_lookahead_scale * last_direction);
    }

    if constexpr (sweep != Sweep::measure) {
      if (updates_momentum || c.clip != 1) io.store(momentum, Io::template narrow<Real>(m));
      if (stored_direction) io.store(stored_direction, Io::template narrow<Real>(direction));
    }
  }
};

template <Sweep sweep>
struct AdamElement {
  template <class T, class Io, class Squares>
  static SGDHESS_INLINE void run(const Io& io, const Buffers& b,
                                 const Coefficients<typename T::Real>& c, Squares& m_squares,
                                 Squares& v_squares) {
    using Real = typename T::Real;
    using Grad = typename T::Grad;
    using Value = typename Io::Value;
    constexpr bool moves_weights = sweep != Sweep::measure;

    Real* const momentum = static_cast<Real*>(b.momentum);
    Real* const variance = static_cast<Real*>(b.second);
    const bool reads_hvp = b.hvp && c.hvp_coef != 0;

    const Weights<T, Io> x(io, b, false, moves_weights);
    const auto g_bits = io.load(static_cast<const Grad*>(b.grad), true);
    const auto h_bits = io.load(static_cast<const Grad*>(b.hvp), reads_hvp);
    const auto m_bits = io.load(momentum, true);
    const auto v_bits = io.load(variance, true);

    Value u = c.inv_scale * Io::widen(g_bits);
    if (reads_hvp) u = u + c.hvp_coef * Io::widen(h_bits);
    const Value last_m = Io::widen(m_bits), last_v = Io::widen(v_bits);
    const Value m = c.momentum_coef * last_m + c.grad_coef * u;
    const Value v = c.beta2 * last_v + (c.one_minus_beta2 * u) * u;

    if constexpr (!moves_weights) {
      m_squares.add(m);
      v_squares.add(v);
    } else {
      Value delta = c.step_size * (m / (Io::sqrt(v) + c.eps));
      Value iterate = x.value();
      if (c.last_lookahead_scale != 0) {
        // Where v was pruned unseen, m/eps would be a huge step that was never taken.
        const Value last_direction =
            Io::where_equal(last_v, Value{}, Value{}, last_m / (Io::sqrt(last_v) + c.last_eps));
        const Value lookahead_offset = c.last_lookahead_scale * last_direction;
        delta = delta - lookahead_offset;
        iterate = iterate - lookahead_offset;
      }
      x.move(io, delta - c.weight_decay * iterate);
      io.store(momentum, Io::template narrow<Real>(m));
      io.store(variance, Io::template narrow<Real>(v));
    }
  }
};

// Calls visit(Element{}) with the element type for this rule and sweep. Adam needs no norm, so it
// never accumulates or applies.
#if defined(__CUDACC__)
#pragma nv_exec_check_disable
#endif
template <class Visitor>
SGDHESS_INLINE void with_element(const Step& step, Visitor&& visit) {
  const bool adam = step.rule == Rule::adam;
  switch (step.sweep) {
    case Sweep::single:
      return adam ? visit(AdamElement<Sweep::single>{}) : visit(MomentumElement<Sweep::single>{});
    case Sweep::measure:
      return adam ? visit(AdamElement<Sweep::measure>{}) : visit(MomentumElement<Sweep::measure>{});
    case Sweep::update:
      return adam ? visit(AdamElement<Sweep::update>{}) : visit(MomentumElement<Sweep::update>{});
    case Sweep::accumulate: return visit(MomentumElement<Sweep::accumulate>{});
    case Sweep::apply: return visit(MomentumElement<Sweep::apply>{});
  }
}

}  // namespace sgdhess
