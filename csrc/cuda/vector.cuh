// The CUDA implementation of `Io` (see element.h). A thread accesses as many elements at a time as
// fill 128 bits of the weights.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <math.h>
#include <type_traits>

#include "../checksum.h"
#include "../codes.h"
#include "../rounding.h"
#include "launch.h"

namespace sgdhess {

constexpr int kWarp = 32;
constexpr unsigned int kWholeWarp = 0xffffffff;

template <class T, int N>
struct Vector {
  T at[N];
};

#define SGDHESS_ELEMENTWISE(Left, Right, op, expression)                     \
  template <class T, int N>                                                  \
  SGDHESS_INLINE Vector<T, N> operator op(Left left, Right right) {          \
    Vector<T, N> result;                                                     \
    _Pragma("unroll") for (int i = 0; i < N; ++i) result.at[i] = expression; \
    return result;                                                           \
  }
#define SGDHESS_VECTOR const Vector<T, N>&
SGDHESS_ELEMENTWISE(SGDHESS_VECTOR, SGDHESS_VECTOR, +, left.at[i] + right.at[i])
SGDHESS_ELEMENTWISE(SGDHESS_VECTOR, SGDHESS_VECTOR, -, left.at[i] - right.at[i])
SGDHESS_ELEMENTWISE(SGDHESS_VECTOR, SGDHESS_VECTOR, *, left.at[i] * right.at[i])
SGDHESS_ELEMENTWISE(SGDHESS_VECTOR, SGDHESS_VECTOR, /, left.at[i] / right.at[i])
SGDHESS_ELEMENTWISE(SGDHESS_VECTOR, T, +, left.at[i] + right)
SGDHESS_ELEMENTWISE(T, SGDHESS_VECTOR, *, left* right.at[i])
#undef SGDHESS_VECTOR
#undef SGDHESS_ELEMENTWISE

// If `whole` is true, the caller guarantees N elements at a 16-byte boundary. Otherwise the thread
// accesses the same elements one by one, so that alignment never changes the order of a sum.
template <class Real, int N, bool whole>
struct CudaIo {
  using Value = Vector<Real, N>;
  using Words = Vector<uint32_t, N>;
  using Scale = int;

  // The bits are held as opaque words, so that the compiler keeps each load as one instruction and
  // does not unpack it before the other loads are issued.
  template <class Stored>
  struct Bits {
    static constexpr int kBytes = N * sizeof(Stored);
    using Wide =
        std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>;
    using Word = std::conditional_t<(kBytes < 4), Stored, Wide>;
    static constexpr int kWords = kBytes / sizeof(Word);
    Word word[kWords];
  };

  int64_t offset;
  int count;

  template <class Stored>
  SGDHESS_INLINE Bits<Stored> load(const Stored* base, bool wanted) const {
    if constexpr (whole) {
      using Word = typename Bits<Stored>::Word;
      Bits<Stored> bits;
#pragma unroll
      for (int i = 0; i < bits.kWords; ++i) {
        bits.word[i] = wanted ? reinterpret_cast<const Word*>(base + offset)[i] : Word{};
      }
      return bits;
    } else {
      Vector<Stored, N> elements;
#pragma unroll
      for (int i = 0; i < N; ++i)
        elements.at[i] = wanted && i < count ? base[offset + i] : Stored(0.0f);
      return bit_cast<Bits<Stored>>(elements);
    }
  }

  template <class Stored>
  SGDHESS_INLINE void store(Stored* base, const Bits<Stored>& bits) const {
    if constexpr (whole) {
      using Word = typename Bits<Stored>::Word;
      // The address is counted in words, because nvcc may split a store that is addressed in
      // elements.
      const uint64_t first = uint64_t(offset) / (sizeof(Word) / sizeof(Stored));
#pragma unroll
      for (int i = 0; i < bits.kWords; ++i)
        reinterpret_cast<Word*>(base)[first + i] = bits.word[i];
    } else {
      const auto elements = bit_cast<Vector<Stored, N>>(bits);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) base[offset + i] = elements.at[i];
      }
    }
  }

  template <class Stored>
  static SGDHESS_INLINE Value widen(const Bits<Stored>& bits) {
    return convert<Real>(bit_cast<Vector<Stored, N>>(bits));
  }

  template <class Stored>
  static SGDHESS_INLINE Bits<Stored> narrow(const Value& value) {
    return bit_cast<Bits<Stored>>(convert<Stored>(value));
  }

  SGDHESS_INLINE Words random(uint32_t seed) const {
    Words words;
#pragma unroll
    for (int i = 0; i < N; ++i) words.at[i] = scramble(seed + uint32_t(offset) + i);
    return words;
  }

  template <class Stored, Draw draw>
  static SGDHESS_INLINE Bits<Stored> round(const Value& value, const Words& random) {
    Vector<uint16_t, N> halves;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float each = float(value.at[i]);
      const uint32_t added = noise<draw>(random.at[i]);
      if constexpr (std::is_same_v<Stored, __half>)
        halves.at[i] = bit_cast<uint16_t>(__half(round_to_float16(each, added)));
      else halves.at[i] = uint16_t(bit_cast<uint32_t>(round_to_bfloat16(each, added)) >> 16);
    }
    return bit_cast<Bits<Stored>>(halves);
  }

  static SGDHESS_INLINE Value where_equal(const Value& a, const Value& b, Value yes,
                                          const Value& no) {
#pragma unroll
    for (int i = 0; i < N; ++i) yes.at[i] = a.at[i] == b.at[i] ? yes.at[i] : no.at[i];
    return yes;
  }

  static SGDHESS_INLINE Value sqrt(Value value) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (sizeof(Real) == 4) value.at[i] = ::sqrtf(value.at[i]);
      else value.at[i] = ::sqrt(value.at[i]);
    }
    return value;
  }

  // The threads that share a block of codes are neighbours in a warp, and all of the warp's threads
  // must decode and encode together. Only the first of them reads and writes the block's scale.
  __device__ __forceinline__ int load_scale(const uint8_t* scales, bool wanted) const {
    return wanted && starts_block() ? scales[scale_index(offset)] : 0;
  }

  template <class Codes>
  static __device__ __forceinline__ Value decode(const Bits<int8_t>& bits, int scale) {
    using Byte = std::conditional_t<Codes::kHasSign, int8_t, uint8_t>;
    const auto codes = bit_cast<Vector<Byte, N>>(bits);
    scale = __shfl_sync(kWholeWarp, scale, 0, kBlock / N);
    Value value;
#pragma unroll
    for (int i = 0; i < N; ++i) value.at[i] = from_bits(Codes::bits_of(int(codes.at[i]), scale));
    return value;
  }

  template <class Codes, Draw draw>
  __device__ __forceinline__ Value encode(int8_t* base, uint8_t* scales, Value value,
                                          const Words& random) const {
    int bits[N], largest = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      bits[i] = int32_t(with_noise(float(value.at[i]), noise<draw>(random.at[i]))) >> 16;
      largest = Codes::most(largest, Codes::size_of(bits[i]));
    }
#pragma unroll
    for (int distance = 1; distance < kBlock / N; distance *= 2)
      largest = Codes::most(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
    const int scale = Codes::scale_for(largest);
    Vector<int8_t, N> codes;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const int low_noise = int(noise<draw>(random.at[i]) & 31);
      const int code = Codes::encode(Codes::size_of(bits[i]), scale, low_noise);
      codes.at[i] = int8_t(Codes::signed_code(code, bits[i]));
      value.at[i] = from_bits(Codes::with_sign(Codes::decode(code, scale), bits[i]));
    }
    store(base, bit_cast<Bits<int8_t>>(codes));
    if (starts_block()) scales[scale_index(offset)] = uint8_t(scale);
    return value;
  }

 private:
  SGDHESS_INLINE bool starts_block() const { return uint32_t(offset) % kBlock == 0 && count > 0; }

  static SGDHESS_INLINE Real from_bits(int bits) { return bit_cast<float>(uint32_t(bits) << 16); }

  template <class To, class From>
  static SGDHESS_INLINE Vector<To, N> convert(const Vector<From, N>& from) {
    Vector<To, N> to;
#pragma unroll
    for (int i = 0; i < N; ++i) to.at[i] = To(from.at[i]);
    return to;
  }
};

// Calls visit(io) for this thread's vectors of the chunk that starts at `begin`, in a tensor of
// `numel` elements. `aligned` says that all buffers start on a 16-byte boundary.
template <class T, class Visitor>
__device__ __forceinline__ void for_each_vector(int64_t begin, int64_t numel, bool aligned,
                                                Visitor visit) {
  using Real = typename T::Real;
  constexpr bool kIsVectorized = !kIsRare<__nv_bfloat16, T>;
  constexpr int kVectorSize = kIsVectorized ? 16 / sizeof(typename T::Weight) : 1;
  // With int8 state, a warp leaves each loop together, even if some of its threads pass the end.
  constexpr int kTogether = T::kIsCoded ? kWarp * kVectorSize : kVectorSize;
  const int length = int(numel - begin < kChunk ? numel - begin : kChunk);
  int at = int(threadIdx.x) * kVectorSize;
  if constexpr (kIsVectorized) {
    const int whole_length = aligned ? length - length % kTogether : 0;
#pragma unroll 1
    for (; at < whole_length; at += kThreads * kVectorSize)
      visit(CudaIo<Real, kVectorSize, true>{begin + at, kVectorSize});
  }
  const int end = T::kIsCoded ? (length + kTogether - 1) / kTogether * kTogether : length;
#pragma unroll 1
  for (; at < end; at += kThreads * kVectorSize)
    visit(CudaIo<Real, kVectorSize, false>{begin + at, length - at});
}

// Accumulates squares in fp64, where no square of an fp32 value overflows or underflows.
struct CudaSquares {
  double sum = 0;

  template <class Real, int N>
  SGDHESS_INLINE void add(const Vector<Real, N>& value) {
#pragma unroll
    for (int i = 0; i < N; ++i) sum = ::fma(double(value.at[i]), double(value.at[i]), sum);
  }
};

// Adds the checksum's terms to a sum of squares that the sweep does not use, which saves registers
// and a reduction over the block. A chunk's sum is an integer below 2⁴⁶, so it is exact.
struct CudaChecksum {
  double& sum;

  template <class Real, int N, bool whole>
  SGDHESS_INLINE void add(const CudaIo<Real, N, whole>& io, const Vector<Real, N>& value) {
    uint32_t terms = 0;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      uint32_t bits;
      if constexpr (sizeof(Real) == 4) bits = bit_cast<uint32_t>(value.at[i]);
      else {
        const uint64_t wide = bit_cast<uint64_t>(value.at[i]);
        bits = uint32_t(wide ^ (wide >> 32));
      }
      if (i < io.count) terms += checksum_term(bits, (uint32_t(io.offset) + i) * kIndexFactor);
    }
    sum += terms;
  }
};

}  // namespace sgdhess
