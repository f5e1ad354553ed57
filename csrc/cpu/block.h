// The CPU's `Io` (see element.h) for int8 state. Its vector consists of whole blocks of codes.h,
// in several registers. The codes are worked on in 16-bit lanes.
#pragma once

#include "../codes.h"
#include "vector.h"

namespace sgdhess {
namespace {

// The baseline has the kernels of all types, which would take long to compile if they were inlined.
#if defined(__AVX2__)
#define SGDHESS_BLOCKWISE SGDHESS_INLINE
#else
#define SGDHESS_BLOCKWISE __attribute__((noinline))
#endif
#define SGDHESS_FOR_PARTS(count) _Pragma("GCC unroll 8") for (int i = 0; i < count; ++i)

template <class Part, int N>
struct Several {
  Part at[N];
};

#define SGDHESS_PARTWISE(Left, Right, op, expression)                      \
  template <class Part, int N>                                             \
  SGDHESS_BLOCKWISE Several<Part, N> operator op(Left left, Right right) { \
    Several<Part, N> result;                                               \
    SGDHESS_FOR_PARTS(N) result.at[i] = expression;                        \
    return result;                                                         \
  }
#define SGDHESS_SEVERAL const Several<Part, N>&
#define SGDHESS_SCALAR std::decay_t<decltype(Part{}[0])>
SGDHESS_PARTWISE(SGDHESS_SEVERAL, SGDHESS_SEVERAL, +, left.at[i] + right.at[i])
SGDHESS_PARTWISE(SGDHESS_SEVERAL, SGDHESS_SEVERAL, -, left.at[i] - right.at[i])
SGDHESS_PARTWISE(SGDHESS_SEVERAL, SGDHESS_SEVERAL, *, left.at[i] * right.at[i])
SGDHESS_PARTWISE(SGDHESS_SEVERAL, SGDHESS_SEVERAL, /, left.at[i] / right.at[i])
SGDHESS_PARTWISE(SGDHESS_SEVERAL, SGDHESS_SCALAR, +, left.at[i] + right)
SGDHESS_PARTWISE(SGDHESS_SCALAR, SGDHESS_SEVERAL, *, left* right.at[i])
#undef SGDHESS_SCALAR
#undef SGDHESS_SEVERAL
#undef SGDHESS_PARTWISE

// One register of 16-bit lanes holds as many values as two registers of floats.
constexpr int kShorts = kVectorBytes / 2;
using I16 = Vector<int16_t>;

// Returns the upper or the lower 16 bits of each word of `first`, and then of `second`.
template <bool kUpper>
SGDHESS_INLINE I16 halves_of(U32 first, U32 second) {
#if defined(__AVX512BW__)
  const U32 pairs = read<U32>(kLanes) * 0x40004 + 0x20000 + 0x10001 * kUpper;
  return I16(_mm512_permutex2var_epi16(__m512i(first), __m512i(pairs), __m512i(second)));
#else
  first = kUpper ? first >> 16 : first & 0xffff;
  second = kUpper ? second >> 16 : second & 0xffff;
#if defined(__AVX2__)
  return I16(_mm256_permute4x64_epi64(_mm256_packus_epi32(__m256i(first), __m256i(second)), 0xd8));
#else
  return bit_cast<I16>(
      Several<U16, 2>{{__builtin_convertvector(first, U16), __builtin_convertvector(second, U16)}});
#endif
#endif
}

// Widens the first or the second half of these bf16 values.
SGDHESS_INLINE F32 floats_of(I16 bits, int half) {
#if defined(__AVX512BW__)
  const U32 places = (read<U32>(kLanes) + 16 * half) << 16;
  return F32(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, __m512i(places), __m512i(bits)));
#elif defined(__AVX2__)
  const __m256i spread = _mm256_permute4x64_epi64(__m256i(bits), 0xd8);
  return F32(half ? _mm256_unpackhi_epi16(__m256i{}, spread)
                  : _mm256_unpacklo_epi16(__m256i{}, spread));
#else
  return F32(__builtin_convertvector(bit_cast<Several<U16, 2>>(bits).at[half], U32) << 16);
#endif
}

// Returns the largest lane. None may be negative.
SGDHESS_INLINE int largest_of(I16 sizes) {
#if defined(__AVX2__)
#if defined(__AVX512BW__)
  const __m256i sixteen = _mm256_max_epi16(_mm512_castsi512_si256(__m512i(sizes)),
                                           _mm512_extracti64x4_epi64(__m512i(sizes), 1));
#else
  const __m256i sixteen = __m256i(sizes);
#endif
  const __m128i eight =
      _mm_max_epi16(_mm256_castsi256_si128(sixteen), _mm256_extracti128_si256(sixteen, 1));
  return uint16_t(~_mm_cvtsi128_si32(_mm_minpos_epu16(~eight)));
#else
  int16_t largest = 0;
  for (int i = 0; i < kShorts; ++i) largest = sizes[i] > largest ? sizes[i] : largest;
  return largest;
#endif
}

template <bool kIsSigned>
SGDHESS_INLINE I16 read_bytes(const int8_t* address) {
#if defined(__AVX512BW__)
  const __m256i bytes = read<__m256i>(address);
  return I16(kIsSigned ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes));
#elif defined(__AVX2__)
  const __m128i bytes = read<__m128i>(address);
  return I16(kIsSigned ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
#else
  using Byte = std::conditional_t<kIsSigned, int8_t, uint8_t>;
  return __builtin_convertvector(read<Vector<Byte, kShorts>>(address), I16);
#endif
}

template <class Real, int kBlocks = 1>
struct BlockIo {
  using PartIo = CpuIo<Real>;
  static constexpr int kVectorSize = kBlocks * kBlock;
  static constexpr int kParts = kVectorSize / PartIo::kVectorSize;
  static constexpr int kShortParts = kVectorSize / kShorts, kFloatParts = 2 * kShortParts;
  static constexpr int kShortsPerBlock = kBlock / kShorts;
  using Scale = Several<int, kBlocks>;
  using Value = Several<typename PartIo::Value, kParts>;
  using Floats = Several<F32, kFloatParts>;
  using Words = Several<U32, kFloatParts>;

  // Codes are read only when they are decoded. `kNothing` stands in for those that are not wanted.
  static constexpr int8_t kNothing[kVectorSize]{};
  template <class Stored>
  using Bits = std::conditional_t<sizeof(Stored) == 1, const int8_t*,
                                  Several<Packed<Stored, PartIo::kVectorSize>, kParts>>;

  int64_t offset;
  int64_t first;  // the index of the element at offset 0

  template <class Stored>
  SGDHESS_BLOCKWISE Bits<Stored> load(const Stored* base, bool wanted) const {
    if constexpr (sizeof(Stored) == 1) {
      if (!wanted) return kNothing;
      __builtin_prefetch(base + offset + kPrefetchBytes);
      return base + offset;
    } else {
      Bits<Stored> bits;
      SGDHESS_FOR_PARTS(kParts) bits.at[i] = part(i).load(base, wanted);
      return bits;
    }
  }

  template <class Stored>
  SGDHESS_BLOCKWISE void store(Stored* base, const Bits<Stored>& bits) const {
    SGDHESS_FOR_PARTS(kParts) part(i).store(base, bits.at[i]);
  }

  template <class Packs>
  static SGDHESS_BLOCKWISE Value widen(const Packs& bits) {
    Value value;
    SGDHESS_FOR_PARTS(kParts) value.at[i] = PartIo::widen(bits.at[i]);
    return value;
  }

  template <class Stored>
  static SGDHESS_BLOCKWISE Bits<Stored> narrow(const Value& value) {
    Bits<Stored> bits;
    SGDHESS_FOR_PARTS(kParts) bits.at[i] = PartIo::template narrow<Stored>(value.at[i]);
    return bits;
  }

  SGDHESS_BLOCKWISE Words random(uint32_t seed) const {
    Words words;
    SGDHESS_FOR_PARTS(kFloatParts)
    words.at[i] = CpuIo<float>{offset + i * kShorts / 2, first}.random(seed);
    return words;
  }

  template <class Stored, Draw draw>
  static SGDHESS_BLOCKWISE Bits<Stored> round(const Value& value, const Words& random) {
    Bits<Stored> bits;
    SGDHESS_FOR_PARTS(kParts)
    bits.at[i] = PartIo::template round<Stored, draw>(value.at[i], random.at[i]);
    return bits;
  }

  static SGDHESS_BLOCKWISE Value where_equal(const Value& a, const Value& b, Value yes,
                                          const Value& no) {
    SGDHESS_FOR_PARTS(kParts) yes.at[i] = a.at[i] == b.at[i] ? yes.at[i] : no.at[i];
    return yes;
  }

  static SGDHESS_BLOCKWISE Value sqrt(Value value) {
    SGDHESS_FOR_PARTS(kParts) value.at[i] = PartIo::sqrt(value.at[i]);
    return value;
  }

  SGDHESS_INLINE Scale load_scale(const uint8_t* scales, bool wanted) const {
    Scale scale;
    SGDHESS_FOR_PARTS(kBlocks)
    scale.at[i] = wanted ? scales[scale_index(offset) + i * kScalesPerBlock] : 0;
    return scale;
  }

  template <class Codes>
  static SGDHESS_BLOCKWISE Value decode(const int8_t* codes, const Scale& scale) {
    Several<I16, kShortParts> bits;
    SGDHESS_FOR_PARTS(kShortParts) {
      const I16 stored = read_bytes<Codes::kHasSign>(codes + i * kShorts);
      bits.at[i] = Codes::bits_of(stored, scale.at[i / kShortsPerBlock]);
    }
    return from_bfloat16(bits);
  }

  template <class Codes, Draw draw>
  SGDHESS_BLOCKWISE Value encode(int8_t* base, uint8_t* scales, const Value& value,
                              const Words& random) const {
    const auto floats = convert<Floats>(value);
    Several<I16, kShortParts> bits, sizes, noises;
    SGDHESS_FOR_PARTS(kShortParts) {
      const U32 a = noise<draw>(random.at[2 * i]), b = noise<draw>(random.at[2 * i + 1]);
      bits.at[i] =
          halves_of<true>(with_noise(floats.at[2 * i], a), with_noise(floats.at[2 * i + 1], b));
      sizes.at[i] = Codes::size_of(bits.at[i]);
      noises.at[i] = halves_of<false>(a, b) & 31;
    }
    Scale found;
    SGDHESS_FOR_PARTS(kBlocks) {
      const I16* const block = sizes.at + i * kShortsPerBlock;
      found.at[i] = Codes::scale_for(largest_of(Codes::most(block[0], block[kShortsPerBlock - 1])));
      scales[scale_index(offset) + i * kScalesPerBlock] = uint8_t(found.at[i]);
    }
    SGDHESS_FOR_PARTS(kShortParts) {
      const int scale = found.at[i / kShortsPerBlock];
      const I16 code = Codes::encode(sizes.at[i], scale, noises.at[i]);
      write(base + offset + i * kShorts,
            __builtin_convertvector(Codes::signed_code(code, bits.at[i]), Vector<int8_t, kShorts>));
      bits.at[i] = Codes::with_sign(Codes::decode(code, scale), bits.at[i]);
    }
    return from_bfloat16(bits);
  }

 private:
  SGDHESS_INLINE PartIo part(int i) const { return {offset + i * PartIo::kVectorSize, first}; }

  static SGDHESS_INLINE Value from_bfloat16(const Several<I16, kShortParts>& bits) {
    Floats floats;
    SGDHESS_FOR_PARTS(kFloatParts) floats.at[i] = floats_of(bits.at[i / 2], i % 2);
    return convert<Value>(floats);
  }

  template <class To, class From>
  static SGDHESS_INLINE To convert(const From& from) {
    if constexpr (std::is_same_v<To, From>) return from;
    else {
      using Source = Vector<std::decay_t<decltype(from.at[0][0])>, kVectorSize>;
      using Target = Vector<std::decay_t<decltype(To{}.at[0][0])>, kVectorSize>;
      return bit_cast<To>(__builtin_convertvector(bit_cast<Source>(from), Target));
    }
  }
};

struct BlockSquares : CpuSquares {
  template <class Part, int N>
  SGDHESS_BLOCKWISE void add(const Several<Part, N>& value) {
    SGDHESS_FOR_PARTS(N) CpuSquares::add(value.at[i]);
  }
};

#undef SGDHESS_FOR_PARTS
#undef SGDHESS_BLOCKWISE

}  // namespace
}  // namespace sgdhess
