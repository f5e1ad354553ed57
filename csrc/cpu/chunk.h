// One chunk of one tensor on one thread, in a version per instruction set.
#pragma once

#include "../scalars.h"

namespace sgdhess {

// The tensor's format says which member is live.
union AnyCoefficients {
  Coefficients<float> narrow;
  Coefficients<double> wide;
};

using ChunkFunction = Sums(const Step& step, const Tensor& tensor,
                           const AnyCoefficients& coefficients, int64_t begin, int64_t end);

ChunkFunction sweep_chunk_baseline;
ChunkFunction sweep_chunk_avx2;

}  // namespace sgdhess
