#pragma once

// Runs kernels. Each block has a thread of the host, on which its threads take turns as fibers.

#include <cuda_runtime_api.h>

#include <functional>
#include <vector>

namespace tutti::emulator {

// What stands for a kernel in CUDA's functions.
struct Kernel {
  std::vector<size_t> parameter_sizes;
  // Copies the arguments, and returns what each thread runs.
  std::function<void()> (*bind)(void** arguments);
};

// Returns when all blocks have ended.
void run_grid(unsigned blocks, unsigned threads, const std::function<void()>& body,
              cudaStream_t stream);

// The rest is for a kernel's threads.

extern __thread uint3 threadIdx, blockIdx, blockDim, gridDim;

// Returns whether any thread has voted true.
bool synchronize_block(bool vote);
// Waits for all lanes, and returns their values.
const unsigned* gather_in_warp(unsigned value);
// Waits for the same group of 32 warps of the grid. Lane i gets the value of the group's warp i.
float gather_in_cluster(float value);
// Lets other threads run. A block that does nothing else gives its core away.
void poll();
// Now and then lets other threads run, or holds up the whole block.
void jitter();

// Told of each load and store of data, with the stream of its kernel. Tests find it by dlsym.
using Observer = void (*)(cudaStream_t stream, const void* address, size_t bytes, bool is_store);
extern "C" Observer tutti_emulator_observer;
extern __thread cudaStream_t kernel_stream;

inline void note_access(const void* address, size_t bytes, bool is_store) {
  if (tutti_emulator_observer != nullptr)
    tutti_emulator_observer(kernel_stream, address, bytes, is_store);
}

}  // namespace tutti::emulator
