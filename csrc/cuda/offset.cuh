// The kernel of eval() and train(), for many tensors in one launch. Each block processes one chunk.
#pragma once

#include "../offset.h"
#include "kernel.cuh"

namespace sgdhess {

struct OffsetLaunch {
  uint32_t* checksums;
  int64_t sign;
  RecordList<Offset> list;
};

static_assert(sizeof(OffsetLaunch) <= 32764, "CUDA's limit on kernel arguments");

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(typename T::Weight) == 2 ? 3 : 4)
    offset_kernel(const OffsetLaunch __grid_constant__ launch) {
  using Real = typename T::Real;
  const int record = launch.list.record_of(int(blockIdx.x));
  const Offset o = launch.list.tensors[record];
  const Real scale = Real(double(launch.sign) * o.scalars->lookahead_scale);
  const Real eps = Real(o.scalars->step_eps);

  const int64_t begin = (int64_t(blockIdx.x) - launch.list.first_block[record]) * kChunk;
  const bool aligned = (uintptr_t(o.weight) | uintptr_t(o.compensation) | uintptr_t(o.direction) |
                        uintptr_t(o.variance)) % 16 == 0;

  Sums sums{};
  CudaChecksum checksum{sums.momentum};
  for_each_vector<T>(begin, o.numel, aligned, [&](const auto io) {
    const auto weights = add_offset<T>(io, o, launch.sign != 0, scale, eps);
    if (launch.checksums) checksum.add(io, weights);
  });

  if (!launch.checksums) return;
  sums = sum_over_block(sums);
  if (threadIdx.x == 0) atomicAdd(&launch.checksums[record], uint32_t(uint64_t(sums.momentum)));
}

}  // namespace sgdhess
