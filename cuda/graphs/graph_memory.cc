#include "cuda/graphs/graph_memory.h"

#include <unistd.h>

#include <list>
#include <mutex>

#include <tutti/cuda/check.h>

namespace tutti::cuda {
namespace {

struct KeptResources {
  struct Entry {
    std::shared_ptr<void> resources;
    std::weak_ptr<void> token;
    pid_t process;  // A forked child must not free its parent's.
  };
  std::mutex mutex;
  std::list<Entry> entries;
};

// Never destroyed: at exit, graphs may still be running.
KeptResources& kept_resources() {
  static auto* kept = new KeptResources;
  return *kept;
}

}  // namespace

void retain_in_graph(cudaStream_t stream, std::shared_ptr<void> object) {
  auto status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  TUTTI_CHECK(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph));
  cudaUserObject_t handle = nullptr;
  TUTTI_CHECK(cudaUserObjectCreate(
      &handle, new std::shared_ptr<void>(std::move(object)),
      [](void* held) { delete static_cast<std::shared_ptr<void>*>(held); }, 1,
      cudaUserObjectNoDestructorSync));
  TUTTI_CHECK(cudaGraphRetainUserObject(graph, handle, 1, cudaGraphUserObjectMove));
}

void keep_for_graphs(std::shared_ptr<void> resources, std::weak_ptr<void> token) {
  const std::lock_guard lock(kept_resources().mutex);
  kept_resources().entries.push_back({std::move(resources), std::move(token), getpid()});
}

void free_unused_graph_resources() {
  std::list<KeptResources::Entry> unused;  // Outlives the lock.
  auto& [mutex, entries] = kept_resources();
  const std::lock_guard lock(mutex);
  for (auto next = entries.begin(); next != entries.end();) {
    const auto entry = next++;
    if (entry->token.expired() && entry->process == getpid())
      unused.splice(unused.end(), entries, entry);
  }
}

}  // namespace tutti::cuda
