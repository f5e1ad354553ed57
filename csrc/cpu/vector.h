// The CPU's implementation of `Io` (see element.h), built on the compiler's portable vector types.
//
// Every instruction set rounds the same way and sums in the same order, so all give the same bits.
// Everything here has internal linkage, because this file is compiled once for each instruction set
// and the linker must not substitute one set's code for another's.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#if defined(__AVX2__)
// GCC 12 wrongly warns about the vectors that this header leaves undefined on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "../checksum.h"
#include "../rounding.h"

namespace sgdhess {
namespace {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#else
constexpr int kVectorBytes = 32;
#endif

template <class T, int N>
struct VectorOf {
  typedef T Type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, N>::Type;

using F32 = Vector<float>;
using U32 = Vector<uint32_t>;
using I32 = Vector<int32_t>;
using U16 = Vector<uint16_t, kVectorBytes / 4>;

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Makes a read or write one unaligned access. Generic tuning would split a 32-byte memcpy in two.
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

// N values of type `Stored` in a register. `narrow` rounds to nearest, with ties to even.
template <class Stored, int N>
struct Packed {
  using Value = Vector<Stored, N>;
  Value bits;
  static SGDHESS_INLINE Packed load(const void* address) { return {read<Value>(address)}; }
  SGDHESS_INLINE void store(void* address) const { write(address, bits); }
  SGDHESS_INLINE Value widen() const { return bits; }
  static SGDHESS_INLINE Packed narrow(Value value) { return {value}; }
};

// bf16 values are held as the floats that they equal, so widening a rounded value costs nothing.
template <int N>
struct Packed<BFloat16, N> {
  using Floats = Vector<float, N>;
  using Words = Vector<uint32_t, N>;
  using Halves = Vector<uint16_t, N>;
  Words bits;

  static SGDHESS_INLINE Packed load(const void* address) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return {Words(_mm512_cvtepu16_epi32(read<__m256i>(address))) << 16};
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) {
      const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(address));
      const Words spread{0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                         0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
      return {Words(_mm256_shuffle_epi8(twice, __m256i(spread)))};
    }
#endif
    return {__builtin_convertvector(read<Halves>(address), Words) << 16};
  }

  SGDHESS_INLINE void store(void* address) const {
#if defined(__AVX2__)
    if constexpr (N == 8) {
      const Words gather{0x07060302, 0x0f0e0b0a, 0, 0, 0, 0, 0x07060302, 0x0f0e0b0a};
      const __m256i halves = _mm256_shuffle_epi8(__m256i(bits), __m256i(gather));
      return write(address, _mm_blend_epi32(_mm256_castsi256_si128(halves),
                                            _mm256_extracti128_si256(halves, 1), 0b1100));
    }
#endif
    write(address, __builtin_convertvector(bits >> 16, Halves));
  }

  SGDHESS_INLINE Floats widen() const { return bit_cast<Floats>(bits); }

  static SGDHESS_INLINE Packed narrow(Floats value) {
#if defined(__AVX512BF16__)
    // The conversion instruction flushes subnormals to zero and produces different NaNs, so it is
    // used only for vectors that contain neither.
    constexpr int kSubnormalOrNan = 0xa1;
    if constexpr (N == 16) {
      if (__builtin_expect(!_mm512_fpclass_ps_mask(value, kSubnormalOrNan), 1))
        return {Words(_mm512_cvtepu16_epi32(__m256i(_mm512_cvtneps_pbh(value)))) << 16};
    }
#endif
    // A NaN becomes all ones, because a carry out of its payload could turn it into a zero.
    const Words wide = bit_cast<Words>(value);
    return {((wide + 0x7fff + ((wide >> 16) & 1)) | Words(value != value)) & 0xffff0000};
  }

  static SGDHESS_INLINE Packed round(Floats value, Words noise) {
    return {bit_cast<Words>(round_to_bfloat16(value, noise))};
  }
};

template <int N>
struct Packed<Float16, N> {
  U16 bits;
  static SGDHESS_INLINE Packed load(const void* address) { return {read<U16>(address)}; }
  SGDHESS_INLINE void store(void* address) const { write(address, bits); }

  static SGDHESS_INLINE Packed round(F32 value, U32 noise) {
    return narrow(round_to_float16(value, noise));
  }

#if defined(__AVX512F__)
  SGDHESS_INLINE F32 widen() const { return F32(_mm512_cvtph_ps(__m256i(bits))); }
  static SGDHESS_INLINE Packed narrow(F32 value) {
    return {U16(_mm512_cvtps_ph(__m512(value), _MM_FROUND_TO_NEAREST_INT))};
  }
#elif defined(__F16C__)
  SGDHESS_INLINE F32 widen() const { return F32(_mm256_cvtph_ps(__m128i(bits))); }
  static SGDHESS_INLINE Packed narrow(F32 value) {
    return {U16(_mm256_cvtps_ph(__m256(value), _MM_FROUND_TO_NEAREST_INT))};
  }
#else
  static constexpr uint32_t kRebias = (127 - 15) << 23;

  static SGDHESS_INLINE U32 select(I32 mask, U32 yes, U32 no) { return mask ? yes : no; }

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
    // Near 0.5 floats are 2⁻²⁴ apart, like subnormal fp16 values, so this addition does the
    // rounding.
    const U32 subnormal = U32(F32(size) + 0.5f) - 0x3f000000;
    const U32 normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
    const U32 special = select(value == value, U32{} + 0x7c00, U32{} + 0x7e00);
    const U32 half =
        select(F32(size) < 0x1p-14f, subnormal, select(F32(size) < 65520.0f, normal, special));
    return {__builtin_convertvector(half | (U32(value) >> 16 & 0x8000), U16)};
  }
#endif
};

constexpr uint32_t kLanes[]{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

// The hardware prefetcher alone falls behind with many buffers, or with much arithmetic.
constexpr int kPrefetchBytes = 1024;

// Accesses one whole vector. chunk.cpp pads a tensor's last elements to a whole one.
template <class Real>
struct CpuIo {
  static constexpr int kVectorSize = kVectorBytes / sizeof(Real);
  using Value = Vector<Real>;
  using Scale = int;  // unused, since block.h handles int8 state
  using Words = Vector<uint32_t, kVectorSize>;
  template <class Stored>
  using Bits = Packed<Stored, kVectorSize>;

  int64_t offset;
  int64_t first;  // the index of the element at offset 0

  template <class Stored>
  SGDHESS_INLINE Bits<Stored> load(const Stored* base, bool wanted) const {
    if (!wanted) return Bits<Stored>{{}};
    __builtin_prefetch(reinterpret_cast<const char*>(base + offset) + kPrefetchBytes);
    return Bits<Stored>::load(base + offset);
  }

  template <class Stored>
  SGDHESS_INLINE void store(Stored* base, Bits<Stored> packed) const {
    packed.store(base + offset);
  }

  template <class Stored>
  static SGDHESS_INLINE Value widen(Bits<Stored> packed) {
    return __builtin_convertvector(packed.widen(), Value);
  }

  template <class Stored>
  static SGDHESS_INLINE Bits<Stored> narrow(Value value) {
    return Bits<Stored>::narrow(value);
  }

  SGDHESS_INLINE Words random(uint32_t seed) const {
    return scramble(read<Words>(kLanes) + (seed + uint32_t(first + offset)));
  }

  template <class Stored, Draw draw>
  static SGDHESS_INLINE Bits<Stored> round(Value value, Words random) {
    using Floats = Vector<float, kVectorSize>;
    return Bits<Stored>::round(__builtin_convertvector(value, Floats), noise<draw>(random));
  }

  static SGDHESS_INLINE Value where_equal(Value a, Value b, Value yes, Value no) {
    return a == b ? yes : no;
  }

  static SGDHESS_INLINE Value sqrt(Value value) {
#if defined(__AVX512F__)
    if constexpr (sizeof(Real) == 4) return _mm512_sqrt_ps(value);
    else return _mm512_sqrt_pd(value);
#elif defined(__AVX2__)
    if constexpr (sizeof(Real) == 4) return _mm256_sqrt_ps(value);
    else return _mm256_sqrt_pd(value);
#else
    for (int i = 0; i < kVectorSize; ++i) value[i] = Real(__builtin_sqrt(value[i]));
    return value;
#endif
  }
};

// Sums the checksum's terms of consecutive vectors of weights, from `offset` on.
template <class T>
struct CpuChecksum {
  using Io = CpuIo<typename T::Real>;
  using Words = typename Io::Words;
  using Weight = typename T::Weight;
  const Weight* weights;
  int64_t offset;
  Words sums{}, keys;

  // `first` is the index of the element at offset 0.
  SGDHESS_INLINE CpuChecksum(const void* base, int64_t offset, int64_t first)
      : weights(static_cast<const Weight*>(base)),
        offset(offset),
        keys((read<Words>(kLanes) + uint32_t(first + offset)) * kIndexFactor) {}

  SGDHESS_INLINE void add_next() {
    const auto value = Io::widen(Io::template Bits<Weight>::load(weights + offset));
    if constexpr (sizeof(Weight) < 8) sums += checksum_term(bit_cast<Words>(value), keys);
    else {
      const auto bits = bit_cast<Vector<uint64_t>>(value);
      sums += checksum_term(__builtin_convertvector(bits ^ (bits >> 32), Words), keys);
    }
    keys += uint32_t(Io::kVectorSize) * kIndexFactor;
    offset += Io::kVectorSize;
  }

  SGDHESS_INLINE void add_next(int elements) {
    for (int done = 0; done < elements; done += Io::kVectorSize) add_next();
  }

  SGDHESS_INLINE uint32_t total(int64_t lanes = Io::kVectorSize) const {
    const Words kept = sums & Words(read<Words>(kLanes) < uint32_t(lanes));
    uint32_t sum = 0;
    for (int i = 0; i < Io::kVectorSize; ++i) sum += kept[i];
    return sum;
  }
};

// Accumulates squares in fp64, where no square of an fp32 value overflows or underflows. Those
// squares are exact, so a fused multiply-add changes no bit. Element i is added to sum i mod 8.
#if defined(__AVX512F__)
struct CpuSquares {
  Vector<double> sums{};

  SGDHESS_INLINE void add(Vector<double> value) { sums += value * value; }

  SGDHESS_INLINE void add(F32 value) {
    const __m512d first = _mm512_cvtps_pd(_mm512_castps512_ps256(value));
    const __m512d second = _mm512_cvtps_pd(_mm512_extractf32x8_ps(value, 1));
    sums = _mm512_fmadd_pd(second, second, _mm512_fmadd_pd(first, first, sums));
  }

  SGDHESS_INLINE double total() const {
    return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
  }
};
#else
struct CpuSquares {
  using F64 = Vector<double>;
  F64 low{}, high{};

  SGDHESS_INLINE void add(F64 value) {
    const F64 sum = low + value * value;
    low = high;
    high = sum;
  }

  SGDHESS_INLINE void add(F32 value) {
#if defined(__AVX2__)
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
#endif

}  // namespace
}  // namespace sgdhess
