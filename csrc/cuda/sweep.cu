// The only file that calls the CUDA runtime. The runtime is linked statically and shares nothing
// with torch's but the driver, hence the cudaSetDevice; the caller restores the current device.
#include "sweep.h"

#include <cuda_runtime.h>

#include <stdexcept>

#include "kernel.cuh"

namespace sgdhess {
namespace {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would be blamed for it
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

}  // namespace

std::string why_cuda_unavailable(int device) {
  try {
    check(cudaSetDevice(device));
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(
        &attributes, sweep_kernel<MomentumElement<Sweep::single>, Types<float, float, float>>));
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

void sweep_cuda(const Work& work, Scratch* scratch, int device, void* stream) {
  check(cudaSetDevice(device));
  pack_launches(work, scratch, [&](Launch& launch, Format format) {
    with_types<__nv_bfloat16, __half>(format, [&](auto types) {
      with_element(launch.step, [&](auto element) {
        void* arguments[] = {&launch};
        check(cudaLaunchKernel(sweep_kernel<decltype(element), decltype(types)>,
                               dim3(blocks_of(launch)), dim3(kThreads), arguments, 0,
                               static_cast<cudaStream_t>(stream)));
      });
    });
  });
}

}  // namespace sgdhess
