// Compiled once per instruction set, with SGDHESS_CHUNK_FUNCTION naming the result.
#include "chunk.h"

#include "../element.h"
#include "vector.h"

namespace sgdhess {
namespace {

// Buffers and coefficients come by value: the stores below could alias anything behind a reference.
template <class Element, class T>
__attribute__((noinline)) Sums sweep_range(const Buffers buffers,
                                           const Coefficients<typename T::Real> c, int64_t begin,
                                           int64_t end) {
  using Whole = CpuIo<typename T::Real, true>;
  using Tail = CpuIo<typename T::Real, false>;
  CpuSquares momentum, gradient;
  int64_t offset = begin;
  for (; offset + Whole::kLanes <= end; offset += Whole::kLanes) {
    Element::template run<T>(Whole{offset, Whole::kLanes}, buffers, c, momentum, gradient);
  }
  if (offset < end) {
    Element::template run<T>(Tail{offset, end - offset}, buffers, c, momentum, gradient);
  }
  return {momentum.total(), gradient.total()};
}

}  // namespace

Sums SGDHESS_CHUNK_FUNCTION(const Step& step, const Tensor& tensor,
                            const AnyCoefficients& coefficients, int64_t begin, int64_t end) {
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

}  // namespace sgdhess
