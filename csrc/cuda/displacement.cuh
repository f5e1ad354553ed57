// The kernel that writes factor × d for many tensors in one launch. Each block processes one chunk.
#pragma once

#include "../displacement.h"
#include "launch.h"
#include "vector.cuh"

namespace sgdhess {

struct DisplacementLaunch {
  const double* factor;
  RecordList<Displacement> list;
};

static_assert(sizeof(DisplacementLaunch) <= 32764, "CUDA's limit on kernel arguments");

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    displacement_kernel(const DisplacementLaunch __grid_constant__ launch) {
  using Real = typename T::Real;
  const int record = launch.list.record_of(int(blockIdx.x));
  const Displacement d = launch.list.tensors[record];
  const Real scale = Real(*d.scale * *launch.factor), eps = d.eps ? Real(*d.eps) : Real(0);

  const int64_t begin = (int64_t(blockIdx.x) - launch.list.first_block[record]) * kChunk;
  const bool aligned =
      (uintptr_t(d.result) | uintptr_t(d.direction) | uintptr_t(d.variance)) % 16 == 0;
  for_each_vector<T>(begin, d.numel, aligned,
                     [&](const auto io) { write_displacement<T>(io, d, scale, eps); });
}

}  // namespace sgdhess
