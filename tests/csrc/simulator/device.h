// A machine of two GPUs, simulated one CUDA thread at a time.
#pragma once

#include <driver_types.h>
#include <vector_types.h>

#include <cstdint>
#include <functional>
#include <vector>

namespace simulator {

struct Position {
  uint3 thread, block;
  dim3 grid;
};
extern Position position;

void block_barrier(int line);
double shuffle_down(unsigned int mask, double value, int distance);
int shuffle_xor(unsigned int mask, int value, int lanes);
int shuffle(unsigned int mask, int value, int lane, int width);
void fence();
unsigned int atomic_add(unsigned int* address, unsigned int value);
unsigned int atomic_increment(unsigned int* address, unsigned int limit);

cudaError_t set_device(int device);
cudaError_t take_last_error();
cudaError_t enqueue(std::function<void()> kernel, dim3 grid, dim3 block, cudaStream_t stream);

enum class BlockOrder : int64_t { forward, backward, shuffled };

struct Schedule {
  int64_t warps_backward;
  BlockOrder blocks;
  int64_t first_block;  // those before it are taken to have run
};

struct Launched {
  int64_t device, stream, blocks;
};

// Runs what has been enqueued.
std::vector<Launched> synchronize(const Schedule& schedule);

}  // namespace simulator
