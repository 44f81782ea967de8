#pragma once

// All that the API needs of CUDA. This header needs none of CUDA's.

#include <memory>
#include <optional>
#include <span>

#include "collective/p2p/p2p_engine.h"

namespace tutti::cuda {

// Where `pointer` points, for a call on `stream`. Costs next to nothing in a process that does not
// use CUDA.
Location locate(const void* pointer, StreamView stream = {});
// The same for a call's many buffers, which often share an allocation and so one answer.
class Locator {
 public:
  explicit Locator(StreamView stream) : stream_(stream) {}

  Location operator()(const void* pointer) {
    if (reinterpret_cast<uintptr_t>(pointer) - known_.begin >= known_.size)
      last_ = locate_allocation(pointer, stream_, known_);
    return last_;
  }

 private:
  static Location locate_allocation(const void* pointer, StreamView stream, Range& extent);

  StreamView stream_;
  Range known_;
  Location last_ = Location::host();
};

// NVTX ranges, which nest. They need no GPU, and cost next to nothing without a profiler.
void push_range(const char* name);
void pop_range();

// The GPU and stream of one of a rank's several buffers.
struct ReplicaStream {
  int device;
  StreamView stream;
};

// The device side of one communicator. One thread at a time.
class Engine {
 public:
  // Throws `unsupported` in a build without CUDA.
  static std::unique_ptr<Engine> make(HostComm& host_comm, P2pEngine& host_p2p);
  virtual ~Engine() = default;
  // Waits for the queued calls. No call may follow. The destructor can wait for the whole GPU.
  virtual void finish() = 0;
  // In a failed group, from any thread: waits until the GPU has let go of the calls' buffers.
  virtual void release_buffers() = 0;

  // Each call is vetted first: that throws `invalid_argument` or `unsupported` if it cannot run,
  // and has no other effect that the ranks could notice.

  // `device` is unknown for a call with no data.
  virtual void validate(std::optional<int> device, StreamView stream, bool is_p2p) = 0;
  virtual Work run(const Call& call, const Plan& plan, const Options& options) = 0;
  virtual Work run_batch(const Call& call, const Plan& plan, const Options& options) = 0;
  virtual void validate_p2p(std::span<const P2pOp> ops) = 0;
  virtual Work exchange(std::span<const P2pOp> ops, const Options& options) = 0;

  virtual void validate_replicas(std::span<const ReplicaStream> replica_streams) = 0;
  virtual Work run_replicas(const Call& call, const Plan& plan,
                            std::span<const ReplicaStream> replica_streams,
                            const Options& options) = 0;

  virtual void validate_devices(std::span<const int> devices) = 0;
  virtual void prepare(const Call& call, std::span<const int> devices) = 0;
  // Both fill in `region`.
  virtual void allocate(const Call& call, Region& region) = 0;
  virtual void register_memory(const Call& call, Region& region) = 0;
};

}  // namespace tutti::cuda
