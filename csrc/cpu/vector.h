// The CPU's `Io` (see element.h), on the compiler's portable vector types.
//
// Every instruction set uses the same 32-byte vectors and no fused multiply-add, so all give the
// same bits. Everything here has internal linkage: this file is compiled once per instruction set,
// and the linker must not swap one's code for another's.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#endif

#include "../layout.h"

namespace sgdhess {
namespace {

using F32 = float __attribute__((vector_size(32)));
using F64 = double __attribute__((vector_size(32)));
using U32 = uint32_t __attribute__((vector_size(32)));
using I32 = int32_t __attribute__((vector_size(32)));
using U16 = uint16_t __attribute__((vector_size(16)));

struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

SGDHESS_INLINE U32 extend(U16 bits) {
#if defined(__AVX2__)
  return U32(_mm256_cvtepu16_epi32(__m128i(bits)));
#else
  return __builtin_convertvector(bits, U32);
#endif
}

// Each lane must already fit in 16 bits.
SGDHESS_INLINE U16 shorten(U32 bits) {
#if defined(__AVX2__)
  const __m256i both = __m256i(bits);
  return U16(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(bits, U16);
#endif
}

SGDHESS_INLINE U32 select(I32 mask, U32 yes, U32 no) { return mask ? yes : no; }

// A vector of `Stored` as it lies in memory. All narrowing rounds to nearest, ties to even.
template <class Stored>
struct Packed;

template <>
struct Packed<float> {
  F32 bits;
  SGDHESS_INLINE F32 widen() const { return bits; }
  static SGDHESS_INLINE Packed narrow(F32 value) { return {value}; }
};

template <>
struct Packed<double> {
  F64 bits;
  SGDHESS_INLINE F64 widen() const { return bits; }
  static SGDHESS_INLINE Packed narrow(F64 value) { return {value}; }
};

template <>
struct Packed<BFloat16> {
  U16 bits;
  SGDHESS_INLINE F32 widen() const { return F32(extend(bits) << 16); }
  static SGDHESS_INLINE Packed narrow(F32 value) {
    const U32 wide = U32(value);
    const U32 rounded = (wide + 0x7fff + ((wide >> 16) & 1)) >> 16;
    return {shorten(select(value == value, rounded, U32{} + 0x7fc0))};
  }
};

template <>
struct Packed<Float16> {
  U16 bits;
#if defined(__F16C__)
  SGDHESS_INLINE F32 widen() const { return F32(_mm256_cvtph_ps(__m128i(bits))); }
  static SGDHESS_INLINE Packed narrow(F32 value) {
    return {U16(_mm256_cvtps_ph(__m256(value), _MM_FROUND_TO_NEAREST_INT))};
  }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  SGDHESS_INLINE F32 widen() const {
    const U32 wide = extend(bits), size = wide & 0x7fff;
    const U32 subnormal = U32(__builtin_convertvector(I32(size), F32) * 0x1p-24f);
    const U32 normal = (size << 13) + kRebias;
    const U32 value = select(size < 0x400, subnormal, select(size < 0x7c00, normal, normal + kRebias));
    return F32(value | (wide & 0x8000) << 16);
  }

  static SGDHESS_INLINE Packed narrow(F32 value) {
    const U32 size = U32(value) & 0x7fffffff;
    // Beside 0.5 a float's last place is 2⁻²⁴, as a subnormal half's is: the addition rounds.
    const U32 subnormal = U32(F32(size) + 0.5f) - 0x3f000000;
    const U32 normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    const U32 special = select(value == value, U32{} + 0x7c00, U32{} + 0x7e00);
    const U32 half =
        select(F32(size) < 0x1p-14f, subnormal, select(F32(size) < 65520.0f, normal, special));
    return {shorten(half | (U32(value) >> 16 & 0x8000))};
  }
#endif
};

// `whole` is false for the last, short vector of a tensor.
template <class Real, bool whole>
struct CpuIo {
  using Value = decltype(Packed<Real>::bits);
  template <class Stored>
  using Bits = Packed<Stored>;
  static constexpr int64_t kLanes = sizeof(Value) / sizeof(Real);

  int64_t offset;
  int64_t count;

  template <class Stored>
  SGDHESS_INLINE Bits<Stored> load(const Stored* base, bool wanted) const {
    decltype(Bits<Stored>::bits) bits{};
    if (wanted) {
      if constexpr (whole) bits = *at<decltype(bits)>(base + offset);
      else std::memcpy(&bits, base + offset, count * sizeof(Stored));
    }
    return {bits};
  }

  template <class Stored>
  SGDHESS_INLINE void store(Stored* base, Bits<Stored> packed) const {
    if constexpr (whole) at<decltype(packed.bits)>(base + offset)->bits = packed.bits;
    else std::memcpy(base + offset, &packed.bits, count * sizeof(Stored));
  }

  template <class Stored>
  static SGDHESS_INLINE Value widen(Bits<Stored> packed) { return packed.widen(); }

  template <class Stored>
  static SGDHESS_INLINE Bits<Stored> narrow(Value value) { return Bits<Stored>::narrow(value); }

  static SGDHESS_INLINE Value sqrt(Value value) {
#if defined(__AVX2__)
    if constexpr (sizeof(Real) == 4) return _mm256_sqrt_ps(value);
    else return _mm256_sqrt_pd(value);
#else
    for (int lane = 0; lane < kLanes; ++lane) value[lane] = Real(__builtin_sqrt(value[lane]));
    return value;
#endif
  }

 private:
  // One unaligned access; generic tuning would split a 32-byte memcpy in two.
  template <class Vector>
  struct __attribute__((packed, may_alias)) Unaligned {
    Vector bits;
    SGDHESS_INLINE operator Vector() const { return bits; }
  };

  template <class Vector>
  static SGDHESS_INLINE Unaligned<Vector>* at(const void* address) {
    return static_cast<Unaligned<Vector>*>(const_cast<void*>(address));
  }
};

// Squares are taken in fp64, where no fp32 value overflows or vanishes.
struct CpuSquares {
  F64 sum{};

  SGDHESS_INLINE void add(F64 value) { sum += value * value; }

  SGDHESS_INLINE void add(F32 value) {
#if defined(__AVX2__)
    const F64 low = _mm256_cvtps_pd(_mm256_castps256_ps128(value));
    const F64 high = _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
#else
    const F64 low{value[0], value[1], value[2], value[3]};
    const F64 high{value[4], value[5], value[6], value[7]};
#endif
    sum += low * low + high * high;
  }

  SGDHESS_INLINE double total() const { return (sum[0] + sum[1]) + (sum[2] + sum[3]); }
};

}  // namespace
}  // namespace sgdhess
