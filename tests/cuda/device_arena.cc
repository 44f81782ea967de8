#include <thread>

#include <tutti/cuda.h>

#include "cuda/runtime/device_memory.h"
#include "tests/cuda/graph.h"
#include "tests/support/arena.h"

namespace tutti::test {
namespace {

class DeviceArena final : public Arena {
 public:
  DeviceArena(Communicator& comm, int device, size_t bytes, Memory memory, bool threads)
      : comm_(comm), threads_(threads), scope_(device), stream_(device) {
    // Allocating can wait for another thread's kernel, which may be waiting for this rank.
    comm.barrier();
    image_ = cuda::PinnedBuffer<std::byte>(bytes);
    void* address = nullptr;
    if (memory == Memory::allocated) {
      registration_ = comm.allocate(bytes, Location::device(device));
      address = registration_.data();
    } else if (memory == Memory::pool) {
      pooled_ = cuda::allocate_temporary<std::byte>(bytes, device, stream_);
      address = pooled_.get();
    } else if (memory == Memory::mapped) {
      address = mapped_.emplace(device, bytes).data();
    } else {
      TUTTI_CHECK(memory == Memory::managed ? cudaMallocManaged(&address, bytes)
                                            : cudaMalloc(&address, bytes));
      plain_ =
          cuda::DeviceBuffer<std::byte>::adopt(static_cast<std::byte*>(address), bytes, device);
    }
    data = static_cast<std::byte*>(address);
    image = image_.data();
    size = bytes;
    if (memory == Memory::registered) registration_ = comm.register_memory({data, bytes});
    comm.barrier();
  }

  ~DeviceArena() override {
    // Freeing can wait for kernels too, and no rank may free what another rank has mapped.
    try {
      stream_.synchronize();
      comm_.barrier();
      registration_ = {};
      comm_.barrier();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a test of a failure.
    }
  }

  void upload(size_t bytes, bool late) override {
    if (late)
      TUTTI_CHECK(cudaLaunchHostFunc(
          stream_.get(), [](void*) { std::this_thread::sleep_for(1ms); }, nullptr));
    cuda::copy_to_device(data, image, bytes, stream_);
  }
  void download(size_t bytes) override {
    if (threads_) stream_.synchronize();  // A copy that waits may hold up another thread's.
    cuda::copy_to_host(image, data, bytes, stream_);
    stream_.synchronize();
    comm_.check();
  }
  void hold_up(std::chrono::milliseconds time) override { launch_spin(time, stream_.get()); }
  StreamView stream() const override { return stream_; }

  void run(Communicator& comm, const std::function<void()>& calls) override {
    if (!in_graphs) return calls();
    // Making or freeing a graph can wait for another thread's kernel.
    if (threads_) comm.barrier();
    graph_.emplace(stream_.get(), calls);
    if (threads_) comm.barrier();
    graph_->launch(stream_.get());
  }

 private:
  Communicator& comm_;
  bool threads_;
  cuda::DeviceScope scope_;
  cuda::Stream stream_;
  cuda::PinnedBuffer<std::byte> image_;
  cuda::DeviceBuffer<std::byte> plain_;
  std::unique_ptr<std::byte[], cuda::Deleter> pooled_;
  std::optional<cuda::DeviceMemory> mapped_;
  RegisteredMemory registration_;
  std::optional<Graph> graph_;
};

}  // namespace

int arena_device(const TestLayout& layout, int rank) {
  return layout.name == "shared_gpu" ? 0 : rank % cuda::device_count();
}

std::unique_ptr<Arena> make_device_arena(const TestLayout& layout, Communicator& comm, size_t bytes,
                                         Memory memory) {
  const int device = arena_device(layout, comm.rank());
  return std::make_unique<DeviceArena>(comm, device, bytes, memory, !layout.processes);
}

}  // namespace tutti::test
