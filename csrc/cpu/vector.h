// The CPU's `Io` (see element.h), on the compiler's portable vector types.
//
// Every instruction set uses the same 32-byte vectors and the same roundings, so all give the
// same bits. Everything here has internal linkage: this file is compiled once per instruction set,
// and the linker must not swap one's code for another's.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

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

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// One unaligned access; generic tuning would split a 32-byte memcpy in two.
template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector bits;
};

template <class Vector>
SGDHESS_INLINE Vector read(const void* address) {
  return static_cast<const Unaligned<Vector>*>(address)->bits;
}

template <class Vector>
SGDHESS_INLINE void write(void* address, Vector bits) {
  static_cast<Unaligned<Vector>*>(address)->bits = bits;
}

SGDHESS_INLINE U32 select(I32 mask, U32 yes, U32 no) { return mask ? yes : no; }

// A vector of `Stored` in a register. All narrowing rounds to nearest, ties to even.
template <class Stored>
struct Packed {
  using Value = std::conditional_t<sizeof(Stored) == 4, F32, F64>;
  Value bits;
  static SGDHESS_INLINE Packed load(const void* address) { return {read<Value>(address)}; }
  SGDHESS_INLINE void store(void* address) const { write(address, bits); }
  SGDHESS_INLINE Value widen() const { return bits; }
  static SGDHESS_INLINE Packed narrow(Value value) { return {value}; }
};

// Held as the floats that they are, so that widening a rounded value again is free.
template <>
struct Packed<BFloat16> {
  U32 bits;

#if defined(__AVX2__)
  static SGDHESS_INLINE Packed load(const void* address) {
    const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(address));
    const U32 spread{0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                     0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
    return {U32(_mm256_shuffle_epi8(twice, __m256i(spread)))};
  }

  SGDHESS_INLINE void store(void* address) const {
    const U32 gather{0x07060302, 0x0f0e0b0a, 0, 0, 0, 0, 0x07060302, 0x0f0e0b0a};
    const __m256i halves = _mm256_shuffle_epi8(__m256i(bits), __m256i(gather));
    write(address, _mm_blend_epi32(_mm256_castsi256_si128(halves),
                                   _mm256_extracti128_si256(halves, 1), 0b1100));
  }
#else
  static SGDHESS_INLINE Packed load(const void* address) {
    return {__builtin_convertvector(read<U16>(address), U32) << 16};
  }

  SGDHESS_INLINE void store(void* address) const {
    write(address, __builtin_convertvector(bits >> 16, U16));
  }
#endif

  SGDHESS_INLINE F32 widen() const { return F32(bits); }

  // A NaN becomes all ones, because rounding could carry its payload over into a zero.
  static SGDHESS_INLINE Packed narrow(F32 value) {
    const U32 wide = U32(value);
    return {((wide + 0x7fff + ((wide >> 16) & 1)) | U32(value != value)) & 0xffff0000};
  }
};

template <>
struct Packed<Float16> {
  U16 bits;
  static SGDHESS_INLINE Packed load(const void* address) { return {read<U16>(address)}; }
  SGDHESS_INLINE void store(void* address) const { write(address, bits); }

#if defined(__F16C__)
  SGDHESS_INLINE F32 widen() const { return F32(_mm256_cvtph_ps(__m128i(bits))); }
  static SGDHESS_INLINE Packed narrow(F32 value) {
    return {U16(_mm256_cvtps_ph(__m256(value), _MM_FROUND_TO_NEAREST_INT))};
  }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  SGDHESS_INLINE F32 widen() const {
    const U32 wide = __builtin_convertvector(bits, U32), size = wide & 0x7fff;
    const U32 subnormal = U32(__builtin_convertvector(I32(size), F32) * 0x1p-24f);
    const U32 normal = (size << 13) + kRebias;
    const U32 value =
        select(size < 0x400, subnormal, select(size < 0x7c00, normal, normal + kRebias));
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
    return {__builtin_convertvector(half | (U32(value) >> 16 & 0x8000), U16)};
  }
#endif
};

// `whole` is false for the last, short vector of a tensor.
template <class Real, bool whole, bool prefetches = false>
struct CpuIo {
  using Value = typename Packed<Real>::Value;
  template <class Stored>
  using Bits = Packed<Stored>;
  static constexpr int64_t kVectorSize = sizeof(Value) / sizeof(Real);

  int64_t offset;
  int64_t count;

  template <class Stored>
  SGDHESS_INLINE Bits<Stored> load(const Stored* base, bool wanted) const {
    if (!wanted) return Bits<Stored>::narrow(Value{});
    if constexpr (whole) {
      // 16-bit sweeps do enough arithmetic to leave the processor's own prefetcher behind.
      if constexpr (prefetches)
        __builtin_prefetch(reinterpret_cast<const char*>(base + offset) + 512);
      return Bits<Stored>::load(base + offset);
    } else {
      Stored padded[kVectorSize]{};
      std::memcpy(padded, base + offset, count * sizeof(Stored));
      return Bits<Stored>::load(padded);
    }
  }

  template <class Stored>
  SGDHESS_INLINE void store(Stored* base, Bits<Stored> packed) const {
    if constexpr (whole) {
      packed.store(base + offset);
    } else {
      Stored padded[kVectorSize];
      packed.store(padded);
      std::memcpy(base + offset, padded, count * sizeof(Stored));
    }
  }

  template <class Stored>
  static SGDHESS_INLINE Value widen(Bits<Stored> packed) {
    return packed.widen();
  }

  template <class Stored>
  static SGDHESS_INLINE Bits<Stored> narrow(Value value) {
    return Bits<Stored>::narrow(value);
  }

  static SGDHESS_INLINE Value where_equal(Value a, Value b, Value yes, Value no) {
    return a == b ? yes : no;
  }

  static SGDHESS_INLINE Value sqrt(Value value) {
#if defined(__AVX2__)
    if constexpr (sizeof(Real) == 4) return _mm256_sqrt_ps(value);
    else return _mm256_sqrt_pd(value);
#else
    for (int i = 0; i < kVectorSize; ++i) value[i] = Real(__builtin_sqrt(value[i]));
    return value;
#endif
  }
};

// Squares are taken in fp64, where no fp32 value overflows or vanishes.
struct CpuSquares {
  F64 low{}, high{};

  SGDHESS_INLINE void add(F64 value) { low += value * value; }

  SGDHESS_INLINE void add(F32 value) {
#if defined(__AVX2__)
    // These squares are exact, so fusing the addition changes no bit.
    const __m256d first = _mm256_cvtps_pd(_mm256_castps256_ps128(value));
    const __m256d second = _mm256_cvtps_pd(_mm256_extractf128_ps(value, 1));
    low = _mm256_fmadd_pd(first, first, low);
    high = _mm256_fmadd_pd(second, second, high);
#else
    const F64 first{value[0], value[1], value[2], value[3]};
    const F64 second{value[4], value[5], value[6], value[7]};
    low += first * first;
    high += second * second;
#endif
  }

  SGDHESS_INLINE double total() const {
    const F64 sum = low + high;
    return (sum[0] + sum[1]) + (sum[2] + sum[3]);
  }
};

}  // namespace
}  // namespace sgdhess
