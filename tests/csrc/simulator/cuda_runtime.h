// Stands in for NVIDIA's header of this name, so that a host compiler takes csrc/cuda/sweep.cu as
// it is. The 16-bit types remain NVIDIA's own. The launch and the last error follow their
// descriptions in cuda_runtime_api.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <memory>

#include "device.h"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __shared__ thread_local  // each block runs on a host thread of its own
#define __launch_bounds__(...)
#define __grid_constant__ &  // one copy for all threads

#define threadIdx (simulator::position.thread)
#define blockIdx (simulator::position.block)
#define gridDim (simulator::position.grid)
#define __syncthreads() simulator::block_barrier(__LINE__)
#define __shfl_down_sync simulator::shuffle_down
#define __shfl_xor_sync simulator::shuffle_xor
#define __shfl_sync simulator::shuffle
#define __threadfence simulator::fence
#define atomicAdd simulator::atomic_add
#define atomicInc simulator::atomic_increment

inline cudaError_t cudaSetDevice(int device) { return simulator::set_device(device); }

inline cudaError_t cudaGetLastError() { return simulator::take_last_error(); }

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorInvalidDevice ? "invalid device ordinal" : "invalid launch";
}

template <class Argument>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, void (*)(const Argument&)) {
  return cudaSuccess;
}

// Like a real launch, this copies the argument now and runs the kernel later.
template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(const Argument&), dim3 grid, dim3 block,
                             void** arguments, size_t, cudaStream_t stream) {
  const auto copy = std::make_shared<Argument>(*static_cast<const Argument*>(arguments[0]));
  return simulator::enqueue([kernel, copy] { kernel(*copy); }, grid, block, stream);
}
