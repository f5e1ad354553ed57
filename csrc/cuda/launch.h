// Packs a sweep into kernel arguments. The driver copies them at each launch, so there is no table
// to upload, to keep alive while earlier steps are in flight, or to go stale in a CUDA graph.
#pragma once

#include <algorithm>
#include <iterator>
#include <memory>

#include "../layout.h"

namespace sgdhess {

constexpr int kThreads = 256;
constexpr int kTensorsPerLaunch = 320;
constexpr int kGroupsPerLaunch = 32;

// Device memory that the blocks of a launch share: this record, followed by one Sums for each
// block. It is zeroed once, when it is allocated.
struct Scratch {
  unsigned int finished_blocks;  // wraps back to zero at the end of each launch
  unsigned int unused[3];
  unsigned int checksums[kTensorsPerLaunch];  // each is set back to zero when it has been read
};

SGDHESS_INLINE Sums* block_sums(Scratch* scratch) { return reinterpret_cast<Sums*>(scratch + 1); }

struct LaunchTensor {
  Buffers buffers;
  int64_t numel;
  int32_t first_block;
  int32_t row;
  int32_t position;
  uint32_t replicas : 23;
  uint32_t group : 6;
  uint32_t role : 2;
  uint32_t aligned : 1;  // whether every buffer starts on a 16-byte boundary
};

// The arguments of one launch, which covers whole tensors of one format with a block for each
// chunk.
struct Launch {
  Step step;
  Scratch* scratch;
  int32_t tensor_count;
  int32_t chunk_count;
  bool first;  // whether this is the sweep's first launch
  bool last;
  Group groups[kGroupsPerLaunch];
  LaunchTensor tensors[kTensorsPerLaunch];
};

static_assert(sizeof(Launch) <= 32764, "CUDA's limit on kernel arguments");

// A launch with no elements still needs one block, to update the device scalars.
inline unsigned int blocks_of(const Launch& launch) { return std::max(launch.chunk_count, 1); }

inline bool has_trend(const Launch& launch) {
  return std::any_of(launch.tensors, launch.tensors + launch.tensor_count,
                     [](const LaunchTensor& tensor) { return tensor.buffers.trend != nullptr; });
}

inline int64_t scratch_bytes(const Tensor* tensors, int64_t count) {
  int64_t blocks = 1;
  for (int64_t i = 0; i < count; ++i) blocks += chunks_in(tensors[i].numel);
  return int64_t(sizeof(Scratch)) + blocks * int64_t(sizeof(Sums));
}

inline bool is_aligned(const Buffers& b) {
  const void* const addresses[] = {b.weight, b.grad,         b.hvp,  b.momentum,
                                   b.second, b.compensation, b.trend};
  return std::all_of(std::begin(addresses), std::end(addresses), [](const void* address) {
    return reinterpret_cast<uintptr_t>(address) % 16 == 0;
  });
}

// Calls submit(launch, format) at least once. The launches must run in order.
template <class Submit>
void pack_launches(const Work& work, Scratch* scratch, Submit&& submit) {
  const auto launch = std::make_unique<Launch>();
  launch->step = work.step;
  launch->scratch = scratch;
  int64_t next = 0;
  do {
    const Format format = next < work.tensor_count ? work.tensors[next].format : Format::f32;
    launch->first = next == 0;
    launch->tensor_count = launch->chunk_count = 0;
    int64_t group_ids[kGroupsPerLaunch];
    int group_count = 0;

    for (; next < work.tensor_count && launch->tensor_count < kTensorsPerLaunch; ++next) {
      const Tensor& tensor = work.tensors[next];
      const int group =
          int(std::find(group_ids, group_ids + group_count, tensor.group) - group_ids);
      if (tensor.format != format || group == kGroupsPerLaunch) break;
      if (group == group_count) {
        group_ids[group_count++] = tensor.group;
        launch->groups[group] = work.groups[tensor.group];
      }
      // A 32-bit chunk index is enough for 2⁴⁵ elements.
      launch->tensors[launch->tensor_count++] = {
          tensor.buffers,           tensor.numel,
          launch->chunk_count,      int32_t(tensor.row),
          int32_t(tensor.position), uint32_t(tensor.replicas),
          uint32_t(group),          uint32_t(tensor.role),
          is_aligned(tensor.buffers)};
      launch->chunk_count += int32_t(chunks_in(tensor.numel));
    }

    launch->last = next == work.tensor_count;
    submit(*launch, format);
  } while (next < work.tensor_count);
}

// The records of one launch of a kernel that needs no step record, with a block for each chunk.
template <class Record>
struct RecordList {
  static constexpr int kCapacity = 540;
  int32_t count;
  int32_t first_block[kCapacity];
  Record tensors[kCapacity];

  // Takes as many of the records as fit, and returns the number of their blocks.
  int32_t fill(const Record* records, int64_t available) {
    count = int32_t(std::min<int64_t>(available, kCapacity));
    int32_t blocks = 0;
    for (int32_t i = 0; i < count; ++i) {
      tensors[i] = records[i];
      first_block[i] = blocks;
      blocks += int32_t(chunks_in(records[i].numel));
    }
    return blocks;
  }

  // Finds the last record that starts at or before the block, which is never an empty one.
  SGDHESS_INLINE int record_of(int block) const {
    int low = 0, high = count - 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_block[middle] <= block) low = middle;
      else high = middle - 1;
    }
    return low;
  }
};

}  // namespace sgdhess
