#pragma once

#include <string>

#include "launch.h"

namespace sgdhess {

// Why the kernels cannot run on this device; empty if they can.
std::string cuda_problem(int device);

// Queues the sweep on `stream` and returns without waiting.
void sweep_cuda(const Work& work, Scratch* scratch, int device, void* stream);

}  // namespace sgdhess
