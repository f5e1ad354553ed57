// Shares a sweep's chunks among threads, then updates the device scalars.
#include "sweep.h"

#include <algorithm>
#include <stdexcept>

#include "chunk.h"

namespace sgdhess {
namespace {

struct Chunk {
  int64_t tensor;
  int64_t begin;
  Sums sums;
};

bool has_avx2() {
#if defined(SGDHESS_WITH_AVX2)
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __builtin_cpu_supports("f16c");
#else
  return false;
#endif
}

const ChunkFunctions& functions_for(const std::string& instruction_set) {
#if defined(SGDHESS_WITH_AVX2)
  if (instruction_set == "avx2" && has_avx2()) return avx2_functions;
#endif
  if (instruction_set == "baseline") return baseline_functions;
  throw std::invalid_argument("no CPU kernels for the instruction set " + instruction_set);
}

Sums sweep_chunks(const Work& work, const Decision& decision, ChunkFunction* sweep_chunk,
                  [[maybe_unused]] int threads) {
  const Step& step = work.step;
  std::vector<AnyCoefficients> coefficients(work.tensor_count);
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  for (int64_t i = 0; i < work.tensor_count; ++i) {
    const Tensor& tensor = work.tensors[i];
    const Group& group = work.groups[tensor.group];
    const ParamScalars& scalars = param_scalars(step.scalars)[tensor.row];
    if (tensor.format == Format::f64)
      coefficients[i].wide = make_coefficients<double>(step, group, decision, scalars);
    else coefficients[i].narrow = make_coefficients<float>(step, group, decision, scalars);
    for (int64_t begin = 0; begin < tensor.numel; begin += kChunk) chunks.push_back({i, begin, {}});
    elements += tensor.numel;
  }

  const int64_t count = int64_t(chunks.size());
  // Long runs of chunks keep the prefetcher busy; sixteen runs a thread keep the load even.
  [[maybe_unused]] const int64_t run = std::clamp<int64_t>(count / (16 * threads), 1, 64);
#pragma omp parallel for schedule(dynamic, run) num_threads(threads) if (elements > 2 * kChunk)
  for (int64_t i = 0; i < count; ++i) {
    // A second sweep runs backwards, to start on what the first left in the cache.
    Chunk& chunk = chunks[computes_sums(step.sweep) ? i : count - 1 - i];
    const Tensor& tensor = work.tensors[chunk.tensor];
    const int64_t end = std::min(chunk.begin + kChunk, tensor.numel);
    chunk.sums = sweep_chunk(step, tensor, coefficients[chunk.tensor], chunk.begin, end);
  }

  Sums sums{};
  for (const Chunk& chunk : chunks) {
    const double replicas = double(work.tensors[chunk.tensor].replicas);
    sums.momentum += chunk.sums.momentum / replicas;
    sums.gradient += chunk.sums.gradient / replicas;
  }
  return sums;
}

}  // namespace

std::vector<std::string> cpu_instruction_sets() {
  if (has_avx2()) return {"avx2", "baseline"};
  return {"baseline"};
}

void sweep_cpu(const Work& work, const std::string& instruction_set, int threads) {
  ChunkFunction* const sweep_chunk = functions_for(instruction_set).sweep;
  const Step& step = work.step;
  const Decision decision = decide(step);
  const Sums sums = decision.skip ? Sums{} : sweep_chunks(work, decision, sweep_chunk, threads);
  if (computes_sums(step.sweep)) step.scalars->sums = sums;
  if (!ends_step(step.sweep)) return;

  for (int64_t i = 0; i < work.tensor_count; ++i) {
    const Tensor& tensor = work.tensors[i];
    const Group& group = work.groups[tensor.group];
    ParamScalars& scalars = param_scalars(step.scalars)[tensor.row];
    if (tensor.format == Format::f64)
      commit_param_scalars<double>(step, group, decision, tensor.active, scalars);
    else commit_param_scalars<float>(step, group, decision, tensor.active, scalars);
  }
  commit_global_scalars(step, decision);
}

void displacements_cpu(const Displacements& work, const std::string& instruction_set,
                       [[maybe_unused]] int threads) {
  DisplacementFunction* const write = functions_for(instruction_set).displacement;
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  for (int64_t i = 0; i < work.count; ++i) {
    const int64_t numel = work.tensors[i].numel;
    for (int64_t begin = 0; begin < numel; begin += kChunk) chunks.push_back({i, begin, {}});
    elements += numel;
  }
#pragma omp parallel for schedule(static) num_threads(threads) if (elements > 2 * kChunk)
  for (int64_t i = 0; i < int64_t(chunks.size()); ++i) {
    const Displacement& tensor = work.tensors[chunks[i].tensor];
    const int64_t end = std::min(chunks[i].begin + kChunk, tensor.numel);
    write(tensor, *work.factor, work.is_f64, chunks[i].begin, end);
  }
}

}  // namespace sgdhess
