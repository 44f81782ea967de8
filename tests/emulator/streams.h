#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>

namespace tutti::emulator {

// Queues `operation`, or adds it to the graph that the stream is being captured in.
void enqueue(cudaStream_t stream, std::function<void()> operation);
bool is_capturing(cudaStream_t stream);

// As the runtime does in most calls: makes the context, and makes it current.
void use_context();
// Keeps `status` for cudaGetLastError, and returns it.
cudaError_t refuse(cudaError_t status);

}  // namespace tutti::emulator
