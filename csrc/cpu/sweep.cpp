// Divides a sweep's chunks among the CPU threads, and then updates the device scalars.
#include "sweep.h"

#include <algorithm>
#include <stdexcept>

#include "chunk.h"

namespace sgdhess {
namespace {

struct Chunk {
  int64_t tensor;
  int64_t begin;
  ChunkSums sums;
  int64_t middle = 0;  // the place of its middle element among those of all tensors
};

// Up to this many elements for each thread, much of a sweep's data stays in the cores' caches.
constexpr int64_t kCachedElements = 1 << 18;

struct InstructionSet {
  std::string name;
  const ChunkFunctions* functions;
};

// Lists the usable instruction sets, fastest first. Each requires all of those that follow it.
std::vector<InstructionSet> find_instruction_sets() {
  std::vector<InstructionSet> found{{"baseline", &baseline_functions}};
#if defined(SGDHESS_WITH_AVX2)
#define SGDHESS_HAS __builtin_cpu_supports
  if (!(SGDHESS_HAS("avx2") && SGDHESS_HAS("fma") && SGDHESS_HAS("f16c"))) return found;
  found.insert(found.begin(), {"avx2", &avx2_functions});
#endif
#if defined(SGDHESS_WITH_AVX512)
  if (!(SGDHESS_HAS("avx512f") && SGDHESS_HAS("avx512bw") && SGDHESS_HAS("avx512dq") &&
        SGDHESS_HAS("avx512vl")))
    return found;
  found.insert(found.begin(), {"avx512", &avx512_functions});
#endif
#if defined(SGDHESS_WITH_AVX512_BF16)
  if (SGDHESS_HAS("avx512bf16")) found.insert(found.begin(), {"avx512_bf16", &avx512_bf16_functions});
#endif
  return found;
}

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> found = find_instruction_sets();
  return found;
}

const ChunkFunctions& functions_for(const std::string& name) {
  for (const InstructionSet& each : instruction_sets()) {
    if (each.name == name) return *each.functions;
  }
  throw std::invalid_argument("no CPU kernels for the instruction set " + name);
}

// Returns the sums of squares, and adds each tensor's checksum to its place in `checksums`.
Sums sweep_chunks(const Work& work, const Decision& decision, ChunkFunction* sweep_chunk,
                  int threads, std::vector<uint32_t>& checksums) {
  const Step& step = work.step;
  std::vector<AnyCoefficients> coefficients(work.tensor_count);
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  for (int64_t i = 0; i < work.tensor_count; ++i) {
    const Tensor& tensor = work.tensors[i];
    const Group& group = work.groups[tensor.group];
    const ParamScalars& scalars = param_scalars(step.scalars)[tensor.row];
    AnyCoefficients& c = coefficients[i];
    if (tensor.format == Format::f64)
      c.wide = make_coefficients<double>(step, group, decision, scalars, tensor.position);
    else c.narrow = make_coefficients<float>(step, group, decision, scalars, tensor.position);
    for (int64_t begin = 0; begin < tensor.numel; begin += kChunk) {
      const int64_t length = std::min(kChunk, tensor.numel - begin);
      chunks.push_back({i, begin, {}, elements + begin + length / 2});
    }
    elements += tensor.numel;
  }

  // Consecutive sweeps go in opposite directions, so that each starts on the data that the previous
  // one left in the cache.
  const bool is_backwards = !computes_sums(step.sweep) || step.sweep == Sweep::gradient;
  const auto sweep_run = [&](int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      Chunk& chunk = chunks[i];
      const Tensor& tensor = work.tensors[chunk.tensor];
      const int64_t end = std::min(chunk.begin + kChunk, tensor.numel);
      chunk.sums = sweep_chunk(step, tensor, coefficients[chunk.tensor], chunk.begin, end);
    }
  };
  const int64_t count = int64_t(chunks.size());
  if (elements < threads * kCachedElements) {
    // Each thread takes the same share in every sweep, and so finds it in its own cache.
    const int shares = elements > 2 * kChunk ? threads : 1;
#pragma omp parallel for schedule(static) num_threads(threads) if (shares > 1)
    for (int share = 0; share < shares; ++share) {
      const auto start_of = [&](int64_t share) {
        const auto is_before = [&](const Chunk& c) { return c.middle * shares < share * elements; };
        return std::partition_point(chunks.begin(), chunks.end(), is_before) - chunks.begin();
      };
      const int64_t first = start_of(share), last = start_of(share + 1);
      if (!is_backwards) sweep_run(first, last);
      else for (int64_t i = last; i > first; --i) sweep_run(i - 1, i);
    }
  } else {
    // Long runs of consecutive chunks keep the prefetcher busy, and sixteen runs per thread keep
    // the load even.
    const int64_t run = std::clamp<int64_t>(count / (16 * threads), 1, 64);
    const int64_t runs = (count + run - 1) / run;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t turn = 0; turn < runs; ++turn) {
      const int64_t first = (is_backwards ? runs - 1 - turn : turn) * run;
      sweep_run(first, std::min(first + run, count));
    }
  }

  Sums sums{};
  for (const Chunk& chunk : chunks) {
    const double replicas = double(work.tensors[chunk.tensor].replicas);
    sums.momentum += chunk.sums.squares.momentum / replicas;
    sums.gradient += chunk.sums.squares.gradient / replicas;
    checksums[chunk.tensor] += chunk.sums.checksum;
  }
  return sums;
}

// Calls visit(chunk, its end) in parallel for the chunks of a list of records, and returns them.
template <class List, class Visitor>
std::vector<Chunk> for_each_chunk(const List& work, [[maybe_unused]] int threads, Visitor visit) {
  std::vector<Chunk> chunks;
  int64_t elements = 0;
  for (int64_t i = 0; i < work.count; ++i) {
    const int64_t numel = work.tensors[i].numel;
    for (int64_t begin = 0; begin < numel; begin += kChunk) chunks.push_back({i, begin, {}});
    elements += numel;
  }
#pragma omp parallel for schedule(static) num_threads(threads) if (elements > 2 * kChunk)
  for (int64_t i = 0; i < int64_t(chunks.size()); ++i)
    visit(chunks[i], std::min(chunks[i].begin + kChunk, work.tensors[chunks[i].tensor].numel));
  return chunks;
}

}  // namespace

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& each : instruction_sets()) names.push_back(each.name);
  return names;
}

void sweep_cpu(const Work& work, const std::string& instruction_set, int threads) {
  ChunkFunction* const sweep_chunk = functions_for(instruction_set).sweep;
  const Step& step = work.step;
  const Decision decision = decide(step);
  std::vector<uint32_t> checksums(work.tensor_count);
  const Sums sums =
      decision.skip ? Sums{} : sweep_chunks(work, decision, sweep_chunk, threads, checksums);
  if (computes_sums(step.sweep)) sums_of(step) = sums;
  if (!ends_step(step.sweep)) return;

  for (int64_t i = 0; i < work.tensor_count; ++i) {
    const Tensor& tensor = work.tensors[i];
    const Group& group = work.groups[tensor.group];
    ParamScalars& scalars = param_scalars(step.scalars)[tensor.row];
    if (tensor.format == Format::f64)
      commit_param_scalars<double>(step, group, decision, tensor.role, checksums[i], scalars);
    else commit_param_scalars<float>(step, group, decision, tensor.role, checksums[i], scalars);
  }
  commit_global_scalars(step, decision);
}

void displacements_cpu(const Displacements& work, const std::string& instruction_set, int threads) {
  DisplacementFunction* const write = functions_for(instruction_set).displacement;
  for_each_chunk(work, threads, [&](Chunk& chunk, int64_t end) {
    write(work, work.tensors[chunk.tensor], chunk.begin, end);
  });
}

void offsets_cpu(const Offsets& work, const std::string& instruction_set, int threads) {
  OffsetFunction* const sweep = functions_for(instruction_set).offset;
  const auto chunks = for_each_chunk(work, threads, [&](Chunk& chunk, int64_t end) {
    chunk.sums.checksum = sweep(work, work.tensors[chunk.tensor], chunk.begin, end);
  });
  if (!work.checksums) return;
  for (const Chunk& chunk : chunks) work.checksums[chunk.tensor] += chunk.sums.checksum;
}

}  // namespace sgdhess
