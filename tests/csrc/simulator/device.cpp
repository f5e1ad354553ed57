// Each CUDA thread is a fiber that runs until it needs the others. ThreadSanitizer is told of only
// the ordering that CUDA promises, so it finds a race whatever order the fibers take. This file
// itself is compiled without sanitizers.
#include "device.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <thread>
#include <utility>

// Null unless ThreadSanitizer is linked.
extern "C" {
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void* __tsan_create_fiber(unsigned int flags);
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned int flags);
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
}

namespace simulator {

Position position;

namespace {

constexpr int kDevices = 2;
constexpr int kWarp = 32;
constexpr int kMostThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;
constexpr unsigned int kSwitchOrdersNothing = 1;

struct Context {
  void* registers[5];
  void* identity;  // ThreadSanitizer's
};

enum class State { ready, at_shuffle, at_barrier, finished };

struct Fiber : Context {
  bool started;
  State state;
  int barrier_line, barriers_passed;
  double offered, received;
  int source;
  bool fenced;
  void* last_atomic;
};

struct Queued {
  std::function<void()> kernel;
  int threads;
  Launched launched;
};

// Blocks take these in turn: two that shared their fibers would seem ordered.
Fiber fiber_sets[2][kMostThreads];
Fiber* running;
Context scheduler;
const Queued* launch;
std::vector<Queued> queue;
int current_device;
cudaError_t last_error;
// Only their addresses matter. Each set of fibers has two barriers, since a thread can reach the
// next before another has left this one.
char block_start, launch_end, barriers[2][2];

[[noreturn]] void fail(const char* what) {
  std::fprintf(stderr, "simulator: %s in block %u\n", what, position.block.x);
  std::_Exit(1);
}

void acquire(void* address) {
  if (__tsan_acquire) __tsan_acquire(address);
}

void release(void* address) {
  if (__tsan_release) __tsan_release(address);
}

// swapcontext would make two system calls a switch, and the sanitizers intercept it and longjmp.
[[gnu::noinline]] void jump_to(Context& target) { __builtin_longjmp(target.registers, 1); }

[[gnu::noinline]] void switch_context(Context& from, Context& to, const ucontext_t* entry = nullptr) {
  if (__builtin_setjmp(from.registers)) return;
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.identity, kSwitchOrdersNothing);
  if (entry) setcontext(entry);
  jump_to(to);
}

void pause_as(State state) {
  running->state = state;
  switch_context(*running, scheduler);
}

void fiber_main() {
  for (;;) {
    running->barriers_passed = 0;
    running->fenced = false;
    running->last_atomic = nullptr;
    acquire(&block_start);
    launch->kernel();
    release(&launch_end);
    pause_as(State::finished);
  }
}

void resume(Fiber* block, int thread) {
  running = block + thread;
  position.thread.x = thread;
  if (std::exchange(running->started, true)) return switch_context(scheduler, *running);

  ucontext_t entry;
  getcontext(&entry);
  entry.uc_link = nullptr;
  entry.uc_stack.ss_size = kStackBytes;
  entry.uc_stack.ss_sp =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  makecontext(&entry, fiber_main, 0);
  if (__tsan_create_fiber) running->identity = __tsan_create_fiber(0);
  switch_context(scheduler, *running, &entry);
}

// A warp gets as far ahead of the others as the barriers let it.
void run_warp(Fiber* block, int first, bool backward) {
  Fiber* const lanes = block + first;
  for (;;) {
    for (int i = 0; i < kWarp; ++i) resume(block, first + (backward ? kWarp - 1 - i : i));
    const auto shuffling = std::count_if(
        lanes, lanes + kWarp, [](const Fiber& lane) { return lane.state == State::at_shuffle; });
    if (shuffling == 0) return;
    if (shuffling < kWarp) fail("part of a warp missed a shuffle");
    for (int i = 0; i < kWarp; ++i) lanes[i].received = lanes[lanes[i].source].offered;
  }
}

void run_block(Fiber* block, bool backward) {
  if (__tsan_get_current_fiber) scheduler.identity = __tsan_get_current_fiber();
  release(&block_start);
  const int threads = launch->threads;
  do {
    for (int first = 0; first < threads; first += kWarp) {
      run_warp(block, backward ? threads - kWarp - first : first, backward);
    }
    for (const Fiber* fiber = block; fiber < block + threads; ++fiber) {
      const bool waits = fiber->state == State::at_barrier;
      if (fiber->state != block->state || (waits && fiber->barrier_line != block->barrier_line)) {
        fail("part of a block missed a barrier");
      }
    }
  } while (block->state == State::at_barrier);
}

void run_launch(const Schedule& schedule) {
  std::vector<unsigned int> order(launch->launched.blocks - schedule.first_block);
  std::iota(order.begin(), order.end(), schedule.first_block);
  if (schedule.blocks == BlockOrder::backward) std::reverse(order.begin(), order.end());
  if (schedule.blocks == BlockOrder::shuffled) std::shuffle(order.begin(), order.end(), std::mt19937());
  position.grid.x = launch->launched.blocks;
  for (size_t turn = 0; turn < order.size(); ++turn) {
    position.block.x = order[turn];
    std::thread(run_block, fiber_sets[turn % 2], schedule.warps_backward).join();
  }
  acquire(&launch_end);
}

}  // namespace

void block_barrier(int line) {
  char* const barrier = &barriers[running >= fiber_sets[1]][running->barriers_passed++ % 2];
  running->barrier_line = line;
  release(barrier);
  pause_as(State::at_barrier);
  acquire(barrier);
}

// A shuffle moves registers. It orders no memory.
static double exchange(unsigned int mask, double value, int source) {
  if (mask != 0xffffffff) fail("a shuffle of part of a warp is not simulated");
  running->offered = value;
  running->source = source;
  pause_as(State::at_shuffle);
  return running->received;
}

static int own_lane() { return position.thread.x % kWarp; }

double shuffle_down(unsigned int mask, double value, int distance) {
  return exchange(mask, value, own_lane() + (own_lane() + distance < kWarp ? distance : 0));
}

int shuffle_xor(unsigned int mask, int value, int lanes) {
  return int(exchange(mask, value, own_lane() ^ lanes));
}

int shuffle(unsigned int mask, int value, int lane, int width) {
  return int(exchange(mask, value, own_lane() / width * width + lane));
}

// CUDA's atomics are relaxed: one publishes only after a fence, and observes only before one.
// See "Atomic Functions" in the CUDA C++ Programming Guide, which also defines atomicInc.
void fence() {
  running->fenced = true;
  if (running->last_atomic) acquire(running->last_atomic);
}

// The kernels order nothing by this atomic, so the simulation does not either.
unsigned int atomic_add(unsigned int* address, unsigned int value) {
  return std::exchange(*address, *address + value);
}

unsigned int atomic_increment(unsigned int* address, unsigned int limit) {
  if (std::exchange(running->fenced, false)) release(address);
  running->last_atomic = address;
  return std::exchange(*address, *address >= limit ? 0 : *address + 1);
}

cudaError_t set_device(int device) {
  if (device < 0 || device >= kDevices) return last_error = cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t take_last_error() { return std::exchange(last_error, cudaSuccess); }

cudaError_t enqueue(std::function<void()> kernel, dim3 grid, dim3 block, cudaStream_t stream) {
  if (grid.x == 0 || grid.x > INT32_MAX || block.x == 0 || block.x > kMostThreads) {
    return last_error = cudaErrorInvalidConfiguration;
  }
  if (grid.y * grid.z * block.y * block.z != 1 || block.x % kWarp) fail("this shape is not simulated");
  const Launched launched{current_device, reinterpret_cast<int64_t>(stream), grid.x};
  queue.push_back({std::move(kernel), int(block.x), launched});
  return cudaSuccess;
}

std::vector<Launched> synchronize(const Schedule& schedule) {
  if (last_error != cudaSuccess) fail("an error was left for the next caller");
  std::vector<Launched> launches;
  for (const Queued& queued : std::exchange(queue, {})) {
    launch = &queued;
    run_launch(schedule);
    launches.push_back(queued.launched);
  }
  current_device = 0;  // so that no call can lean on the one before it
  return launches;
}

}  // namespace simulator
