// Stochastic rounding to 16 bits. `Float` and `Word` are float and uint32_t, or vectors of them.
// sgdhess_fused/update/rounding.py and kernels/update/rounding.py use the same random bits, so that
// all backends round alike.
#pragma once

#include <cstring>

#include "layout.h"

namespace sgdhess {

template <class To, class From>
static SGDHESS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// An element's random word is scramble(seed + its index).
template <class Word>
static SGDHESS_INLINE Word scramble(Word word) {
  word *= 0x9e3779b1u;
  word = (word ^ (word >> 16)) * 0x85ebca6bu;
  return word ^ (word >> 15);
}

SGDHESS_INLINE uint32_t seed_of(double step, int64_t position) {
  return scramble(scramble(uint32_t(int64_t(step))) + uint32_t(position));
}

// Each buffer uses different random bits. The step depends on how the moments were rounded, so
// sharing bits would bias the rounding of the weights.
enum class Draw { momentum, second, weight, trend };

template <Draw draw, class Word>
static SGDHESS_INLINE Word noise(Word word) {
  if constexpr (draw == Draw::momentum) return word & 0xffffu;
  else if constexpr (draw == Draw::second) return (word * 0xc2b2ae35u) >> 16;
  else if constexpr (draw == Draw::trend) return (word * 0xa7d4eb2fu) >> 16;
  else return word >> 16;
}

// No noise is added to a NaN, because a carry out of its payload could turn it into a zero.
template <class Float, class Word>
static SGDHESS_INLINE Word with_noise(Float value, Word noise) {
  const Word bits = bit_cast<Word>(value);
  return value == value ? bits + noise : bits;
}

template <class Float, class Word>
static SGDHESS_INLINE Float add_and_truncate(Float value, Word noise, uint32_t kept) {
  return bit_cast<Float>(with_noise(value, noise) & kept);
}

template <class Float, class Word>
static SGDHESS_INLINE Float round_to_bfloat16(Float value, Word noise) {
  return add_and_truncate(value, noise, 0xffff0000u);
}

// Subnormal fp16 values have the same spacing as the values just above 2⁻¹⁴, so they are shifted
// into that range, rounded there, and shifted back.
template <class Float, class Word>
static SGDHESS_INLINE Float round_to_float16(Float value, Word noise) {
  constexpr uint32_t kLeastNormal = 0x38800000u, kSign = 0x80000000u;
  const Word bits = bit_cast<Word>(value);
  const Float lift =
      bit_cast<Float>((bits & ~kSign) < kLeastNormal ? (bits & kSign) | kLeastNormal : Word{});
  return add_and_truncate(value + lift, noise >> 3, 0xffffe000u) - lift;
}

}  // namespace sgdhess
