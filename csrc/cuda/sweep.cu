// Launches the CUDA kernels. This is the only file that calls the CUDA runtime. That runtime is
// linked statically and shares only the driver with torch's, so each entry point sets its own
// current device. The caller restores the previous one.
#include "sweep.h"

#include <cuda_runtime.h>

#include <stdexcept>

#include "displacement.cuh"
#include "kernel.cuh"
#include "offset.cuh"

namespace sgdhess {
namespace {

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which the next launch would otherwise report
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

}  // namespace

std::string why_cuda_unavailable(int device) {
  try {
    check(cudaSetDevice(device));
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(
        &attributes, sweep_kernel<MomentumElement, Types<float, float, float>>));
  } catch (const std::runtime_error& error) {
    return error.what();
  }
  return "";
}

void sweep_cuda(const Work& work, Scratch* scratch, int device, void* stream) {
  check(cudaSetDevice(device));
  pack_launches(work, scratch, [&](Launch& launch, Format format) {
    with_kernel<__nv_bfloat16, __half>(launch.step, format, [&](auto element, auto types) {
      using T = decltype(types);
      auto* kernel = sweep_kernel<decltype(element), T>;
      constexpr bool kIsPlain = std::is_same_v<typename T::Weight, float> && !T::kIsCoded;
      if constexpr (kIsAdam<decltype(element)> && kIsPlain) {
        if (!has_trend(launch)) kernel = sweep_kernel<PlainAdamElement, T>;
      }
      void* arguments[] = {&launch};
      check(cudaLaunchKernel(kernel, dim3(blocks_of(launch)), dim3(kThreads), arguments, 0,
                             static_cast<cudaStream_t>(stream)));
    });
  });
}

void displacements_cuda(const Displacements& work, int device, void* stream) {
  check(cudaSetDevice(device));
  const auto launch = std::make_unique<DisplacementLaunch>();
  launch->factor = work.factor;
  for (int64_t first = 0; first < work.count; first += launch->list.count) {
    const int32_t blocks = launch->list.fill(work.tensors + first, work.count - first);
    void* arguments[] = {launch.get()};
    with_displacement_types<__nv_bfloat16>(work, [&](auto types) {
      check(cudaLaunchKernel(displacement_kernel<decltype(types)>, dim3(blocks), dim3(kThreads),
                             arguments, 0, static_cast<cudaStream_t>(stream)));
    });
  }
}

void offsets_cuda(const Offsets& work, int device, void* stream) {
  check(cudaSetDevice(device));
  const auto launch = std::make_unique<OffsetLaunch>();
  launch->sign = work.sign;
  for (int64_t first = 0; first < work.count; first += launch->list.count) {
    const int32_t blocks = launch->list.fill(work.tensors + first, work.count - first);
    if (!blocks) continue;
    launch->checksums = work.checksums ? work.checksums + first : nullptr;
    void* arguments[] = {launch.get()};
    with_offset_types<__nv_bfloat16, __half>(work, [&](auto types) {
      check(cudaLaunchKernel(offset_kernel<decltype(types)>, dim3(blocks), dim3(kThreads),
                             arguments, 0, static_cast<cudaStream_t>(stream)));
    });
  }
}

}  // namespace sgdhess
