// The element half of the rules, for the CPU and the GPU alike. It knows nothing of indexing.
//
// `Io` is one vector's worth of elements at one offset:
//   Value                 Real in each lane, with + − × ÷
//   load(base, wanted)    the stored bits; zeros, and no access, if not wanted or past the end
//   store(base, bits)
//   widen(bits), narrow<Stored>(value), sqrt(value)
// Loads are apart from widening so that a GPU thread has all of them in flight at once.
#pragma once

#include "scalars.h"

namespace sgdhess {

// The weights with their Kahan compensation, if any.
template <class T, class Io>
struct Position {
  using Weight = typename T::Weight;
  using Value = typename Io::Value;
  using Bits = typename Io::template Bits<Weight>;

  Weight* weight;
  Weight* compensation;
  Bits weight_bits;
  Bits compensation_bits;

  SGDHESS_INLINE Position(const Io& io, const Buffers& b, bool read, bool moved)
      : weight(static_cast<Weight*>(b.weight)),
        compensation(sizeof(Weight) == 2 ? static_cast<Weight*>(b.compensation) : nullptr),
        weight_bits(io.load(weight, read || moved)),
        compensation_bits(io.load(compensation, compensation && moved)) {}

  SGDHESS_INLINE Value value() const { return Io::widen(weight_bits); }

  SGDHESS_INLINE void move(const Io& io, Value delta) const {
    if (compensation) delta = delta + Io::widen(compensation_bits);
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
    constexpr bool mixes = sweep != Sweep::apply;
    constexpr bool steps = sweep != Sweep::accumulate && sweep != Sweep::measure;

    Real* const momentum = static_cast<Real*>(b.momentum);
    Real* const stored_direction = static_cast<Real*>(b.second);
    const bool corrects = mixes && b.hvp && c.hessian != 0;
    const bool decays = mixes && c.decay != 0;
    // The last lead lies along the last direction, so it goes in the sweep that overwrites that.
    const bool retreats = mixes && sweep != Sweep::measure && c.retreat != 0;

    const Position<T, Io> x(io, b, decays, steps || retreats);
    const auto g_bits = io.load(static_cast<const Grad*>(b.grad), mixes);
    const auto h_bits = io.load(static_cast<const Grad*>(b.hvp), corrects);
    const auto m_bits = io.load(momentum, true);
    const auto direction_bits = io.load(stored_direction, stored_direction != nullptr);

    Value m = Io::widen(m_bits);
    Value direction = stored_direction ? Io::widen(direction_bits) : m;
    const Value last_direction = direction;

    if constexpr (mixes) {
      Value g = c.unscale * Io::widen(g_bits);
      if (sweep != Sweep::update && c.sums_g) g_squares.add(g);
      m = c.keep * m + c.take * g;
      if (corrects) m = m + c.hessian * Io::widen(h_bits);
      if (decays) {
        m = m + (c.pull * x.value() + c.drift * last_direction);
        g = g + c.decay * x.value();
      }
      if constexpr (!steps) m_squares.add(m);
      direction = c.ahead_g * g;
    }

    if constexpr (steps) {
      if constexpr (sweep != Sweep::single) m = c.clip * m;
      direction = stored_direction ? direction + c.ahead_m * m : m;
      Value delta = c.stride * direction;
      if (retreats) delta = delta - c.retreat * last_direction;
      x.move(io, delta);
    } else if (retreats) {
      x.move(io, -c.retreat * last_direction);
    }

    if constexpr (sweep != Sweep::measure) {
      if (mixes || c.clip != 1) io.store(momentum, Io::template narrow<Real>(m));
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
    constexpr bool steps = sweep != Sweep::measure;

    Real* const momentum = static_cast<Real*>(b.momentum);
    Real* const variance = static_cast<Real*>(b.second);
    const bool corrects = b.hvp && c.hessian != 0;

    const Position<T, Io> x(io, b, false, steps);
    const auto g_bits = io.load(static_cast<const Grad*>(b.grad), true);
    const auto h_bits = io.load(static_cast<const Grad*>(b.hvp), corrects);
    const auto m_bits = io.load(momentum, true);
    const auto v_bits = io.load(variance, true);

    Value u = c.unscale * Io::widen(g_bits);
    if (corrects) u = u + c.hessian * Io::widen(h_bits);
    const Value last_m = Io::widen(m_bits), last_v = Io::widen(v_bits);
    const Value m = c.keep * last_m + c.take * u;
    const Value v = c.keep_v * last_v + (c.take_v * u) * u;

    if constexpr (!steps) {
      m_squares.add(m);
      v_squares.add(v);
    } else {
      Value delta = c.stride * (m / (Io::sqrt(v) + c.eps));
      Value iterate = x.value();
      if (c.retreat != 0) {
        const Value lead = c.retreat * (last_m / (Io::sqrt(last_v) + c.last_eps));
        delta = delta - lead;
        iterate = iterate - lead;
      }
      x.move(io, delta - c.decay * iterate);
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
