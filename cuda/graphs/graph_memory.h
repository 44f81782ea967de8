#pragma once

// A graph may outlive the communicator whose calls it holds, and still be replayed.

#include <cuda_runtime_api.h>

#include <memory>

namespace tutti::cuda {

// Keeps `object` until the graph that `stream` is being captured in, its copies and its executables
// are destroyed, and their replays have ended. CUDA then drops it on a thread of its own, where its
// destructor must not call CUDA.
void retain_in_graph(cudaStream_t stream, std::shared_ptr<void> object);

// Keeps `resources` of a closed communicator for as long as graphs hold `token`.
void keep_for_graphs(std::shared_ptr<void> resources, std::weak_ptr<void> token);
// Frees those that no graph needs any more, which can wait for the GPU.
void free_unused_graph_resources();

}  // namespace tutti::cuda
