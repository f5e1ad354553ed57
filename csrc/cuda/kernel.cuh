// The multi-tensor kernel. Each block sweeps one chunk; whichever finishes last adds up the
// blocks' sums in block order and updates the device scalars, so no block ever waits for another.
#pragma once

#include "../element.h"
#include "launch.h"
#include "vector.cuh"

namespace sgdhess {

// Adam for launches without a trend. With fp32 weights, the registers that this saves leave room
// for one more resident block.
struct PlainAdamElement : AdamElement {
  template <class T, class Io, class... Rest>
  static SGDHESS_INLINE void run(const Io& io, Buffers b, Rest&... rest) {
    b.trend = nullptr;
    AdamElement::run<T>(io, b, rest...);
  }
};

template <class Element>
constexpr bool kIsAdam = std::is_base_of_v<AdamElement, Element>;
template <class Element>
constexpr bool kIsGradient = std::is_same_v<Element, GradientElement>;
template <class Element>
constexpr bool kIsWrapper = std::is_same_v<Element, WrapperElement>;

// Returns the step record, and tells the compiler which rule and sweeps this kernel can be given,
// so that it drops the scalar code of the others.
template <class Element>
__device__ __forceinline__ Step step_of(const Launch& launch) {
  Step step = launch.step;
  if (kIsGradient<Element>) step.sweep = Sweep::gradient;
  else if (kIsWrapper<Element>) {
    step.rule = Rule::sgd;
    step.sweep = step.sweep == Sweep::to_iterate ? Sweep::to_iterate : Sweep::record_step;
  } else if (is_wrapper_sweep(step.sweep)) __builtin_unreachable();
  else if (kIsAdam<Element>) step.rule = Rule::adam;
  else if (step.rule == Rule::adam) __builtin_unreachable();
  return step;
}

// Sums over the threads of a block. Every thread must call it, and thread 0 gets the total.
__device__ __forceinline__ Sums sum_over_block(Sums sums) {
  __shared__ Sums of_warp[kThreads / kWarp];
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    sums.momentum += __shfl_down_sync(kWholeWarp, sums.momentum, distance);
    sums.gradient += __shfl_down_sync(kWholeWarp, sums.gradient, distance);
  }
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sums;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < kThreads / kWarp; ++warp) {
      sums.momentum += of_warp[warp].momentum;
      sums.gradient += of_warp[warp].gradient;
    }
  }
  return sums;
}

// Finds this block's tensor, which is the last one that starts at or before the block. Empty
// tensors just before it have the same start.
__device__ __forceinline__ const LaunchTensor& tensor_of_block(const Launch& launch) {
  int low = 0, high = launch.tensor_count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (launch.tensors[middle].first_block <= int(blockIdx.x)) low = middle;
    else high = middle - 1;
  }
  return launch.tensors[low];
}

template <class Element, class T>
__device__ __forceinline__ Sums sweep_chunk(const LaunchTensor& tensor,
                                            const Coefficients<typename T::Real> c) {
  const Buffers buffers = tensor.buffers;
  const int64_t begin = (int64_t(blockIdx.x) - tensor.first_block) * kChunk;
  CudaSquares momentum, gradient;
  CudaChecksum checksum{momentum.sum};  // a sweep that moves the weights needs no ‖m‖²
  for_each_vector<T>(begin, tensor.numel, tensor.aligned, [&](const auto io) {
    Element::template run<T>(io, buffers, c, momentum, gradient, checksum);
  });
  const Sums sums{momentum.sum, gradient.sum};
  if constexpr (kIsGradient<Element>) return Element::completed(sums, buffers, c);
  else return sums;
}

// Adds up the blocks' sums and updates the device scalars. Only the last block to finish runs it,
// so no other block is still reading them.
template <class Real>
__device__ __forceinline__ void finalize(const Launch& launch, const Step& step,
                                         const Decision& decision) {
  if (computes_sums(step.sweep)) {
    // The reads are volatile because other blocks wrote these sums, and this block's L1 cache may
    // be stale.
    const volatile Sums* of_block = block_sums(launch.scratch);
    Sums sums{};
    for (int block = int(threadIdx.x); block < launch.chunk_count; block += kThreads) {
      sums.momentum += of_block[block].momentum;
      sums.gradient += of_block[block].gradient;
    }
    sums = sum_over_block(sums);
    if (threadIdx.x == 0) {
      const Sums earlier = launch.first ? Sums{} : sums_of(step);
      sums_of(step) = {earlier.momentum + sums.momentum, earlier.gradient + sums.gradient};
    }
  }
  if (!ends_step(step.sweep)) return;

  for (int i = int(threadIdx.x); i < launch.tensor_count; i += kThreads) {
    const LaunchTensor& tensor = launch.tensors[i];
    volatile unsigned int& stored = launch.scratch->checksums[i];
    const uint32_t checksum = stored;
    stored = 0;
    commit_param_scalars<Real>(step, launch.groups[tensor.group], decision, Role(tensor.role),
                               checksum, param_scalars(step.scalars)[tensor.row]);
  }
  __syncthreads();  // the loop reads the sum of past norms, which the next line changes
  if (threadIdx.x == 0 && launch.last) commit_global_scalars(step, decision);
}

// Memory bandwidth depends on the number of loads in flight, so each kernel asks for as many
// resident blocks as its registers allow without spilling.
template <class Element, class T>
SGDHESS_INLINE constexpr int resident_blocks() {
  if (kIsGradient<Element>) return 4;
  if (std::is_same_v<typename T::Weight, float>)
    return std::is_same_v<Element, AdamElement> || T::kIsCoded ? 3 : 4;
  return kIsAdam<Element> || T::kIsCoded || sizeof(typename T::Real) == 8 ? 2 : 3;
}

// Each element rule has its own kernel, because a shared one would give every rule Adam's register
// count.
template <class Element, class T>
__global__ void __launch_bounds__(kThreads, resident_blocks<Element, T>())
    sweep_kernel(const Launch __grid_constant__ launch) {
  using Real = typename T::Real;
  __shared__ Decision decision;
  __shared__ Coefficients<Real> coefficients;
  __shared__ bool finished_last;

  const Step step = step_of<Element>(launch);
  const bool has_chunk = launch.chunk_count > 0;
  const LaunchTensor& tensor = tensor_of_block(launch);
  if (threadIdx.x == 0) {
    // The results go through locals, because ThreadSanitizer does not see a call write its result.
    const Decision decided = decide(step);
    decision = decided;
    if (has_chunk) {
      const auto made =
          make_coefficients<Real>(step, launch.groups[tensor.group], decided,
                                  param_scalars(step.scalars)[tensor.row], tensor.position);
      coefficients = made;
    }
  }
  __syncthreads();  // thread 0 has made the coefficients

  Sums sums{};
  if (has_chunk && !decision.skip) sums = sweep_chunk<Element, T>(tensor, coefficients);
  const bool takes_checksum = has_chunk && coefficients.takes_checksum;
  if (computes_sums(step.sweep) || takes_checksum) sums = sum_over_block(sums);

  // Each block draws a ticket from a counter to learn whether it finished last. Only thread 0 has
  // read the device scalars, so it need not wait for the block's other threads.
  if (threadIdx.x == 0) {
    if (takes_checksum) {
      atomicAdd(&launch.scratch->checksums[&tensor - launch.tensors],
                uint32_t(uint64_t(sums.momentum)));
      sums.momentum = 0;
    }
    if (has_chunk && computes_sums(step.sweep)) {
      block_sums(launch.scratch)[blockIdx.x] = {sums.momentum / tensor.replicas,
                                                sums.gradient / tensor.replicas};
    }
    __threadfence();  // publishes this block's sums before it draws the ticket
    finished_last = atomicInc(&launch.scratch->finished_blocks, gridDim.x - 1) == gridDim.x - 1;
    if (finished_last) __threadfence();  // orders the ticket before the reads of the sums
  }
  __syncthreads();  // thread 0 has drawn this block's ticket
  if (finished_last) finalize<Real>(launch, step, decision);
}

}  // namespace sgdhess
