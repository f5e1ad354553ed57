// The format of int8 state. sgdhess_fused/update/codes.py and kernels/update/codes.py have the same
// arithmetic, and docs/precision.md describes the format for users.
//
// A block of 32 consecutive values shares a scale. That is the exponent, as bf16 and fp32 store it,
// of the least power of two that no value of the block exceeds. Each value has a one-byte code. Code
// 0 stands for zero, and the last code for that power of two. The upper half of the codes divides
// each power of two into 16 steps, and the lower half into 4, which reaches further down.
//
// So every code stands for a bf16 value, and a block that changes its scale can keep most of its
// values exactly. That matters for Adam's v, which would gather the errors of a thousand steps.
#pragma once

#include "layout.h"

namespace sgdhess {

// `Word` is int or a vector of int16_t, and holds the bits of a bf16 value or a code. A moment with
// a sign has the codes −127 to 127. Adam's v has 0 to 255, and so covers the squares of that range.
template <bool kIsSigned>
struct Codes {
  static constexpr bool kHasSign = kIsSigned;
  static constexpr int16_t kLast = kIsSigned ? 127 : 255;
  // A value's height is its bits less those that code 0 would have. A coarse step adds 32 to the
  // height, and a fine step adds 8.
  static constexpr int16_t kKnee = 32 * (kLast / 2);
  static constexpr int16_t kTop = kKnee + 8 * (kLast - kLast / 2);
  static constexpr int16_t kInfinity = 0x7f80;

  // A NaN is stored as infinity.
  template <class Word>
  static SGDHESS_INLINE Word size_of(Word bits) {
    return least(bits & 0x7fff, Word{} + kInfinity);
  }

  // The least scale keeps every code's value out of the subnormal range.
  static SGDHESS_INLINE int scale_for(int largest_size) {
    return most((largest_size + 127) >> 7, kTop / 128 + 2);
  }

  // Rounds up with a probability of the remainder, given five random bits in `noise`.
  template <class Word>
  static SGDHESS_INLINE Word encode(Word size, int scale, Word noise) {
    // A v that is not zero must never become zero, or the step m/√v would be huge.
    const Word lowest = kIsSigned ? Word{} : size == 0 ? Word{} : Word{} + 32;
    const Word height = most(size - floor_of(scale), lowest);
    return (most(height, (height << 2) - int16_t(3 * kKnee)) + noise) >> 5;
  }

  template <class Word>
  static SGDHESS_INLINE Word decode(Word code, int scale) {
    const Word height = least(code << 5, (code << 3) + int16_t(3 * kKnee / 4));
    return code == 0 ? Word{} : height + floor_of(scale);
  }

  // Returns the bits of the value that a stored code stands for.
  template <class Word>
  static SGDHESS_INLINE Word bits_of(Word stored, int scale) {
    if constexpr (kIsSigned) return with_sign(decode(stored < 0 ? -stored : stored, scale), stored);
    else return decode(stored, scale);
  }

  template <class Word>
  static SGDHESS_INLINE Word with_sign(Word size, Word like) {
    if constexpr (kIsSigned) return size | (like & INT16_MIN);
    else return size;
  }

  // Returns the byte to store for the code of a value with these bits.
  template <class Word>
  static SGDHESS_INLINE Word signed_code(Word code, Word bits) {
    if constexpr (kIsSigned) return bits < 0 ? -code : code;
    else return code;
  }

  template <class Word>
  static SGDHESS_INLINE Word most(Word a, Word b) {
    return a > b ? a : b;
  }

 private:
  template <class Word>
  static SGDHESS_INLINE Word least(Word a, Word b) {
    return a < b ? a : b;
  }

  static SGDHESS_INLINE int16_t floor_of(int scale) { return int16_t((scale << 7) - kTop); }
};

}  // namespace sgdhess
