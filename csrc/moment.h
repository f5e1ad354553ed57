// Reads and writes one vector of a buffer of the state, in whichever type that is stored. element.h
// describes `Io`.
#pragma once

#include "codes.h"
#include "rounding.h"

namespace sgdhess {

// Which of a block's scales belongs to each buffer.
constexpr int kMomentumSlot = 0, kSecondSlot = 1, kTrendSlot = 2;

template <class State, class Io, bool kIsSigned = true>
struct Moment {
  using Value = typename Io::Value;
  static constexpr bool kIsCoded = sizeof(State) == 1;

  State* base;
  uint8_t* scales = nullptr;
  typename Io::template Bits<State> bits;
  typename Io::Scale scale{};

  // `buffer` may be null. Then, or if it is not `wanted`, the value is zero and nothing is read.
  SGDHESS_INLINE Moment(const Io& io, void* buffer, uint8_t* block_scales, int slot, bool wanted)
      : base(static_cast<State*>(buffer)), bits(io.load(base, wanted)) {
    if constexpr (kIsCoded) scale = io.load_scale(scales = block_scales + slot, wanted);
  }

  SGDHESS_INLINE Value value() const {
    if constexpr (kIsCoded) return Io::template decode<Codes<kIsSigned>>(bits, scale);
    else return Io::widen(bits);
  }

  // Returns the value as it was stored, because d and the look-ahead offset are later rebuilt from
  // the stored value.
  template <Draw draw, class Words>
  SGDHESS_INLINE Value store(const Io& io, Value value, const Words& random) const {
    if constexpr (kIsCoded) {
      return io.template encode<Codes<kIsSigned>, draw>(base, scales, value, random);
    } else if constexpr (sizeof(State) == 2) {
      const auto rounded = Io::template round<State, draw>(value, random);
      io.store(base, rounded);
      return Io::widen(rounded);
    } else {
      io.store(base, Io::template narrow<State>(value));
      return value;
    }
  }
};

// Adam's v, which has no sign.
template <class State, class Io>
using Variance = Moment<State, Io, false>;

}  // namespace sgdhess
