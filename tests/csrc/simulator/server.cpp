// Serves the CUDA half of csrc/bindings.cpp over stdin and stdout, since a sanitizer needs a process
// of its own. cuda_simulator.py is the client. Every value travels as a length and that many bytes.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/sweep.h"
#include "device.h"

using namespace sgdhess;

namespace {

enum class Request : int64_t { problem, scratch_bytes, upload, sweep, displacements, offsets };

struct Allocation {
  char* start;
  char* data;
  size_t bytes;
};

template <class T>
std::vector<T> receive_all() {
  uint64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::_Exit(0);
  std::vector<T> values(bytes / sizeof(T));
  if (bytes % sizeof(T) != 0) throw std::length_error("Python and C++ disagree on a record's size");
  if (bytes && std::fread(values.data(), bytes, 1, stdin) != 1) std::_Exit(1);
  return values;
}

template <class T>
T receive() {
  return receive_all<T>().at(0);
}

void send(const void* data, uint64_t bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  if (bytes) std::fwrite(data, bytes, 1, stdout);
}

template <class Values>
void send(const Values& values) {
  send(values.data(), values.size() * sizeof(values[0]));
}

// Each buffer ends where its allocation does, and lies as far off a 16-byte boundary as the original.
std::vector<Allocation> upload() {
  std::vector<Allocation> allocations;
  std::vector<char*> addresses;
  for (const int64_t offset : receive_all<int64_t>()) {
    const auto contents = receive_all<char>();
    char* const start = static_cast<char*>(std::malloc(offset + contents.size()));
    std::copy(contents.begin(), contents.end(), start + offset);
    allocations.push_back({start, start + offset, contents.size()});
    addresses.push_back(start + offset);
  }
  send(addresses);
  return allocations;
}

void queue_sweep() {
  const auto step = receive<Step>();
  const auto groups = receive_all<Group>();
  const auto tensors = receive_all<Tensor>();
  const auto scratch = receive<Scratch*>();
  const auto device = receive<int64_t>();
  const auto stream = receive<void*>();
  sweep_cuda({step, groups.data(), tensors.data(), int64_t(tensors.size())}, scratch, device, stream);
}

void queue_displacements() {
  const auto tensors = receive_all<Displacement>();
  const auto factor = receive<const double*>();
  const bool is_f64 = receive<int64_t>();
  const auto storage = receive<Storage>();
  const auto device = receive<int64_t>();
  const auto stream = receive<void*>();
  displacements_cuda({tensors.data(), int64_t(tensors.size()), factor, is_f64, storage}, device,
                     stream);
}

void queue_offsets() {
  const auto tensors = receive_all<Offset>();
  const auto checksums = receive<uint32_t*>();
  const auto sign = receive<int64_t>();
  const auto format = receive<Format>();
  const auto storage = receive<Storage>();
  const auto device = receive<int64_t>();
  const auto stream = receive<void*>();
  offsets_cuda({tensors.data(), int64_t(tensors.size()), checksums, sign, format, storage},
               device, stream);
}

// The host's records are gone before any kernel runs.
void run(void (*queue)(), const std::vector<Allocation>& allocations) {
  const auto schedule = receive<simulator::Schedule>();
  std::string error;
  try {
    queue();
  } catch (const std::runtime_error& thrown) {
    error = thrown.what();
  }
  send(simulator::synchronize(schedule));
  send(error);
  for (const Allocation& allocation : allocations) {
    send(allocation.data, allocation.bytes);
    std::free(allocation.start);
  }
}

}  // namespace

int main() {
  for (std::vector<Allocation> allocations;; std::fflush(stdout)) {
    switch (receive<Request>()) {
      case Request::problem: send(why_cuda_unavailable(receive<int64_t>())); break;
      case Request::upload: allocations = upload(); break;
      case Request::sweep: run(queue_sweep, allocations); break;
      case Request::displacements: run(queue_displacements, allocations); break;
      case Request::offsets: run(queue_offsets, allocations); break;
      case Request::scratch_bytes: {
        const auto tensors = receive_all<Tensor>();
        send(std::vector{scratch_bytes(tensors.data(), tensors.size())});
      }
    }
  }
}
