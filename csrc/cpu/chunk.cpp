// The loops over one chunk of one tensor. This file is compiled once for each instruction set, and
// SGDHESS_FUNCTIONS names the table of functions that each build exports.
#include "chunk.h"

#include "../element.h"
#include "block.h"
#include "vector.h"

namespace sgdhess {
namespace {

// The loops process whole lines of this many elements. Every vector size divides it.
template <class T>
constexpr int64_t kLine = T::kIsCoded ? kBlock : 16;

template <class T>
using IoFor = std::conditional_t<T::kIsCoded, BlockIo<typename T::Real>, CpuIo<typename T::Real>>;

template <class T>
constexpr bool kIsSlow = T::kIsCoded && kIsRare<BFloat16, T>;

// Whether this instruction set leaves the types T to another, which keeps the build short. The
// build with bf16 instructions differs from the AVX-512 one only in rounding to the nearest bf16,
// which only bf16 weights need.
#if defined(__AVX512BF16__)
template <class T>
constexpr bool kIsLeft = kIsSlow<T> || !std::is_same_v<typename T::Weight, BFloat16>;
constexpr const ChunkFunctions& kOtherSet = avx512_functions;
#elif defined(__AVX2__)
template <class T>
constexpr bool kIsLeft = kIsSlow<T>;
constexpr const ChunkFunctions& kOtherSet = baseline_functions;
#else
template <class T>
constexpr bool kIsLeft = false;
constexpr const ChunkFunctions& kOtherSet = baseline_functions;
#endif

// The checksum reads the weights back from the cache, this many elements behind the update. Taking
// it from the registers would lengthen a chain of dependent instructions that is long already.
constexpr int64_t kChecksumLag = 128;

struct NoChecksum {
  template <class Io>
  SGDHESS_INLINE void add(const Io&, typename Io::Value) {}
};

// Zero-padded copies of the elements that follow the last whole line.
template <class T>
struct Tail {
  int64_t begin;
  int64_t count;
  alignas(64) char lines[7][kLine<T> * sizeof(typename T::Real)];
  int used = 0;

  Tail(int64_t end) : begin(end - end % kLine<T>), count(end % kLine<T>) {}

  void* copy_of(const void* buffer, int64_t size) {
    if (!buffer) return nullptr;
    char* const line = lines[used++];
    std::memset(line, 0, sizeof lines[0]);
    return std::memcpy(line, static_cast<const char*>(buffer) + begin * size, count * size);
  }

  void write_back(void* buffer, const void* line, int64_t size) const {
    if (buffer) std::memcpy(static_cast<char*>(buffer) + begin * size, line, count * size);
  }

  uint8_t* scales_in(uint8_t* scales) const { return scales ? scales + scale_index(begin) : scales; }
};

// Only the common dtypes get specialized loops, which keeps the build short. The x86 baseline gets
// none, because only processors from before 2013 use it.
template <class T>
constexpr bool kWorthSpecializing =
#if defined(__x86_64__) && !defined(__AVX2__)
    false &&
#endif
    std::is_same_v<typename T::Weight, typename T::Grad> && sizeof(typename T::Real) == 4 &&
    !T::kIsCoded;

// The buffers and coefficients are passed by value. Behind a reference they could alias the stores
// below, and the compiler would reload them in every iteration.
template <class Element, class T>
__attribute__((noinline)) ChunkSums sweep_lines(Buffers b, Coefficients<typename T::Real> c,
                                                int64_t begin, int64_t end, int64_t first) {
  using Io = IoFor<T>;
  std::conditional_t<T::kIsCoded, BlockSquares, CpuSquares> momentum, gradient;
  CpuChecksum<T> checksum(b.weight, begin, first);
  NoChecksum none;
  const auto sweep = [&]() __attribute__((always_inline)) {
    for (int64_t offset = begin; offset < end; offset += Io::kVectorSize) {
      Element::template run<T>(Io{offset, first}, b, c, momentum, gradient, none);
      if (c.takes_checksum && offset - checksum.offset >= kChecksumLag)
        checksum.add_next(Io::kVectorSize);
    }
    while (c.takes_checksum && checksum.offset < end) checksum.add_next();
    return ChunkSums{{momentum.total(), gradient.total()}, checksum.total()};
  };
  // These assignments change no value. They tell the compiler what is constant under the common
  // settings, so that it emits loops with few branches.
  const auto sweep_as = [&](Sweep usual) __attribute__((always_inline)) {
    c.parts = parts_of(usual);
    return sweep();
  };
  if constexpr (kWorthSpecializing<T> && std::is_same_v<Element, MomentumElement>) {
    if (!b.second && c.last_lookahead_scale == 0 && !c.takes_checksum && c.parts.stores) {
      b.second = nullptr;
      c.last_lookahead_scale = 0;
      c.takes_checksum = false;
      if (!c.parts.updates_momentum) return sweep_as(Sweep::apply);
      return c.parts.moves_weights ? sweep_as(Sweep::single) : sweep_as(Sweep::accumulate);
    }
  }
  // Under look-ahead there is no h, and only the sweep that takes the whole step takes a checksum.
  constexpr bool kIsAdam = std::is_same_v<Element, AdamElement>;
  if constexpr (kWorthSpecializing<T> && (kIsAdam || std::is_same_v<Element, MomentumElement>)) {
    const bool looks_ahead = c.takes_checksum && c.last_lookahead_scale != 0 && !b.hvp;
    if (looks_ahead && c.parts.updates_momentum && !c.sums_gradient && (kIsAdam || !b.second)) {
      b.hvp = nullptr;
      if (!kIsAdam) b.second = nullptr;
      c.takes_checksum = true;
      c.sums_gradient = false;
      if (sizeof(typename T::Weight) == 2 && b.compensation) return sweep_as(Sweep::single);
      b.compensation = nullptr;
      return sweep_as(Sweep::single);
    }
  }
  return sweep();
}

// The work on a block of int8 state is one long chain of dependent instructions, which leaves the
// processor waiting. So Adam's usual step takes several blocks at a time, and GCC interleaves them.
// It returns the checksum.
constexpr int64_t kWideLine = 4 * kBlock;

template <class T>
#if !defined(__clang__)
__attribute__((optimize("schedule-insns", "sched-pressure", "fp-contract=off", "no-math-errno",
                        "no-trapping-math")))
#endif
__attribute__((noinline)) uint32_t
wide_adam_lines(Buffers b, Coefficients<float> c, int64_t begin, int64_t end) {
  b.hvp = b.trend = b.compensation = nullptr;
  c.parts = parts_of(Sweep::single);
  BlockSquares unused;
  NoChecksum none;
  CpuChecksum<T> checksum(b.weight, begin, 0);
  for (int64_t offset = begin; offset < end; offset += kWideLine) {
    AdamElement::run<T>(BlockIo<float, kWideLine / kBlock>{offset, 0}, b, c, unused, unused, none);
    if (c.takes_checksum && offset - checksum.offset >= kChecksumLag) checksum.add_next(kWideLine);
  }
  while (c.takes_checksum && checksum.offset < end) checksum.add_next();
  return checksum.total();
}

// Returns the checksum of the tail's weights without their padding.
template <class T>
uint32_t checksum_of(const Tail<T>& tail, const void* line) {
  uint32_t sum = 0;
  for (int64_t offset = 0; offset < tail.count; offset += CpuIo<typename T::Real>::kVectorSize) {
    CpuChecksum<T> checksum(line, offset, tail.begin);
    checksum.add_next();
    sum += checksum.total(tail.count - offset);
  }
  return sum;
}

template <class Element, class T>
ChunkSums sweep_range(const Buffers& b, const Coefficients<typename T::Real>& c, int64_t begin,
                      int64_t end) {
  constexpr int64_t kWeight = sizeof(typename T::Weight), kGrad = sizeof(typename T::Grad),
                    kState = sizeof(typename T::State);
  constexpr bool kIsGradient = std::is_same_v<Element, GradientElement>;
  Tail<T> tail(end);
  uint32_t first_checksum = 0;
  if constexpr (kVectorBytes == 64 && T::kIsCoded && std::is_same_v<Element, AdamElement>) {
    if (c.parts.stores && !b.hvp && !b.trend && !b.compensation) {
      first_checksum = wide_adam_lines<T>(b, c, begin, end - end % kWideLine);
      begin = end - end % kWideLine;
    }
  }
  auto [sums, checksum] = sweep_lines<Element, T>(b, c, begin, tail.begin, 0);
  if (tail.count) {
    Buffers padded{nullptr, tail.copy_of(b.grad, kGrad), tail.copy_of(b.hvp, kGrad)};
    if (!kIsGradient) {
      padded.weight = tail.copy_of(b.weight, kWeight);
      padded.momentum = tail.copy_of(b.momentum, kState);
      padded.second = tail.copy_of(b.second, kState);
      padded.compensation = tail.copy_of(b.compensation, kWeight);
      padded.trend = tail.copy_of(b.trend, kState);
      padded.block_scales = tail.scales_in(b.block_scales);
    }
    const Sums more = sweep_lines<Element, T>(padded, c, 0, kLine<T>, tail.begin).squares;
    sums = {sums.momentum + more.momentum, sums.gradient + more.gradient};
    if (!kIsGradient && c.takes_checksum) checksum += checksum_of<T>(tail, padded.weight);
    if (!kIsGradient && c.parts.stores) {
      tail.write_back(b.weight, padded.weight, kWeight);
      tail.write_back(b.momentum, padded.momentum, kState);
      tail.write_back(b.second, padded.second, kState);
      tail.write_back(b.compensation, padded.compensation, kWeight);
      tail.write_back(b.trend, padded.trend, kState);
    }
  }
  if constexpr (kIsGradient) sums = Element::completed(sums, b, c);
  return {sums, first_checksum + checksum};
}

ChunkSums sweep_chunk(const Step& step, const Tensor& tensor, const AnyCoefficients& coefficients,
                      int64_t begin, int64_t end) {
  ChunkSums sums{};
  with_kernel<BFloat16, Float16>(step, tensor.format, [&](auto element, auto types) {
    using Element = decltype(element);
    using T = decltype(types);
    if constexpr (kIsLeft<T>) sums = kOtherSet.sweep(step, tensor, coefficients, begin, end);
    else if constexpr (sizeof(typename T::Real) == 8)
      sums = sweep_range<Element, T>(tensor.buffers, coefficients.wide, begin, end);
    else sums = sweep_range<Element, T>(tensor.buffers, coefficients.narrow, begin, end);
  });
  return sums;
}

template <class T>
__attribute__((noinline)) void displacement_lines(Displacement d, typename T::Real scale,
                                                  typename T::Real eps, int64_t begin, int64_t end) {
  for (int64_t offset = begin; offset < end; offset += IoFor<T>::kVectorSize)
    write_displacement<T>(IoFor<T>{offset, 0}, d, scale, eps);
}

template <class T>
void displacement_range(const Displacement& d, double factor, int64_t begin, int64_t end) {
  using Real = typename T::Real;
  constexpr int64_t kState = sizeof(typename T::State);
  const Real scale = Real(*d.scale * factor), eps = d.eps ? Real(*d.eps) : Real(0);
  Tail<T> tail(end);
  displacement_lines<T>(d, scale, eps, begin, tail.begin);
  if (!tail.count) return;
  Real result[kLine<T>];
  const Displacement padded{result, tail.copy_of(d.direction, kState),
                            tail.copy_of(d.variance, kState), tail.scales_in(d.block_scales)};
  displacement_lines<T>(padded, scale, eps, 0, kLine<T>);
  tail.write_back(d.result, result, sizeof(Real));
}

void displacement_chunk(const Displacements& work, const Displacement& d, int64_t begin,
                        int64_t end) {
  with_displacement_types<BFloat16>(work, [&](auto types) {
    using T = decltype(types);
    if constexpr (kIsLeft<T>) kOtherSet.displacement(work, d, begin, end);
    else displacement_range<T>(d, *work.factor, begin, end);
  });
}

// Like sweep_lines, this takes the record by value and lets the checksum lag behind.
template <class T>
__attribute__((noinline)) uint32_t offset_lines(Offset o, int64_t sign, bool takes_checksum,
                                                int64_t begin, int64_t end) {
  using Real = typename T::Real;
  const Real scale = Real(double(sign) * o.scalars->lookahead_scale);
  const Real eps = Real(o.scalars->step_eps);
  CpuChecksum<T> checksum(o.weight, begin, 0);
  for (int64_t offset = begin; sign && offset < end; offset += IoFor<T>::kVectorSize) {
    add_offset<T>(IoFor<T>{offset, 0}, o, true, scale, eps);
    if (takes_checksum && offset - checksum.offset >= kChecksumLag)
      checksum.add_next(IoFor<T>::kVectorSize);
  }
  while (takes_checksum && checksum.offset < end) checksum.add_next();
  return checksum.total();
}

template <class T>
uint32_t offset_range(const Offsets& work, const Offset& o, int64_t begin, int64_t end) {
  constexpr int64_t kWeight = sizeof(typename T::Weight), kState = sizeof(typename T::State);
  Tail<T> tail(end);
  const uint32_t checksum = offset_lines<T>(o, work.sign, work.checksums, begin, tail.begin);
  if (!tail.count) return checksum;
  const Offset padded{tail.copy_of(o.weight, kWeight), tail.copy_of(o.compensation, kWeight),
                      tail.copy_of(o.direction, kState), tail.copy_of(o.variance, kState),
                      tail.scales_in(o.block_scales), o.scalars};
  if (work.sign) {
    offset_lines<T>(padded, work.sign, false, 0, kLine<T>);
    tail.write_back(o.weight, padded.weight, kWeight);
    tail.write_back(o.compensation, padded.compensation, kWeight);
  }
  return checksum + checksum_of<T>(tail, padded.weight);
}

uint32_t offset_chunk(const Offsets& work, const Offset& o, int64_t begin, int64_t end) {
  uint32_t checksum = 0;
  with_offset_types<BFloat16, Float16>(work, [&](auto types) {
    using T = decltype(types);
    if constexpr (kIsLeft<T>) checksum = kOtherSet.offset(work, o, begin, end);
    else checksum = offset_range<T>(work, o, begin, end);
  });
  return checksum;
}

}  // namespace

const ChunkFunctions SGDHESS_FUNCTIONS{sweep_chunk, displacement_chunk, offset_chunk};

}  // namespace sgdhess
