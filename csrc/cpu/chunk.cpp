// Compiled once per instruction set, with SGDHESS_FUNCTIONS naming the result.
#include "chunk.h"

#include "../element.h"
#include "vector.h"

namespace sgdhess {
namespace {

// On x86 the baseline serves only processors from before 2013, and would double the build time.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kWorthSpecializing = false;
#else
constexpr bool kWorthSpecializing = true;
#endif

// Buffers and coefficients come by value: the stores below could alias anything behind a reference.
template <class Element, class T>
__attribute__((noinline)) Sums sweep_range(const Buffers buffers,
                                           const Coefficients<typename T::Real> c, int64_t begin,
                                           int64_t end) {
  using Real = typename T::Real;
  constexpr int64_t kVectorSize = CpuIo<Real, true>::kVectorSize;
  CpuSquares momentum, gradient;
  int64_t offset = begin;
  // Two vectors of Real are one cache line, and one prefetch.
  const auto sweep_lines = [&](const Buffers& b,
                               const Coefficients<Real>& c) __attribute__((always_inline)) {
    for (; offset + 2 * kVectorSize <= end; offset += 2 * kVectorSize) {
      Element::template run<T>(CpuIo<Real, true, true>{offset, kVectorSize}, b, c, momentum,
                               gradient);
      Element::template run<T>(CpuIo<Real, true>{offset + kVectorSize, kVectorSize}, b, c, momentum,
                               gradient);
    }
  };

  // Assigning what is already so gives the usual settings loops of their own, with few branches.
  if (kWorthSpecializing && !buffers.second && c.last_lookahead_scale == 0) {
    Buffers usual_buffers = buffers;
    Coefficients<Real> usual = c;
    usual_buffers.second = nullptr;
    usual.last_lookahead_scale = 0;
    if (c.weight_decay == 0) {
      usual.weight_decay = 0;
      sweep_lines(usual_buffers, usual);
    } else {
      sweep_lines(usual_buffers, usual);
    }
  } else {
    sweep_lines(buffers, c);
  }
  for (; offset < end; offset += kVectorSize) {
    const CpuIo<Real, false> io{offset, end - offset < kVectorSize ? end - offset : kVectorSize};
    Element::template run<T>(io, buffers, c, momentum, gradient);
  }
  return {momentum.total(), gradient.total()};
}

Sums sweep_chunk(const Step& step, const Tensor& tensor, const AnyCoefficients& coefficients,
                 int64_t begin, int64_t end) {
  Sums sums{};
  with_types<BFloat16, Float16>(tensor.format, [&](auto types) {
    using T = decltype(types);
    with_element(step, [&](auto element) {
      using Element = decltype(element);
      if constexpr (sizeof(typename T::Real) == 8) {
        sums = sweep_range<Element, T>(tensor.buffers, coefficients.wide, begin, end);
      } else {
        sums = sweep_range<Element, T>(tensor.buffers, coefficients.narrow, begin, end);
      }
    });
  });
  return sums;
}

template <class Real>
void displacement_range(const Displacement d, double factor, int64_t offset, int64_t end) {
  constexpr int64_t kVectorSize = CpuIo<Real, true>::kVectorSize;
  const Real scale = Real(*d.scale * factor), eps = d.eps ? Real(*d.eps) : Real(0);
  for (; offset + kVectorSize <= end; offset += kVectorSize)
    write_displacement(CpuIo<Real, true>{offset, kVectorSize}, d, scale, eps);
  if (offset < end) write_displacement(CpuIo<Real, false>{offset, end - offset}, d, scale, eps);
}

void displacement_chunk(const Displacement& tensor, double factor, bool is_f64, int64_t begin,
                        int64_t end) {
  (is_f64 ? displacement_range<double> : displacement_range<float>)(tensor, factor, begin, end);
}

}  // namespace

const ChunkFunctions SGDHESS_FUNCTIONS{sweep_chunk, displacement_chunk};

}  // namespace sgdhess
