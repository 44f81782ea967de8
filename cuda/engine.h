#pragma once

// All that the API needs of CUDA. This header needs none of CUDA's.

#include <memory>
#include <optional>
#include <span>

#include "collective/p2p/p2p_engine.h"

namespace tutti::cuda {

// The GPU and stream of one of a rank's several buffers.
struct ReplicaStream {
  int device;
  StreamView stream;
};

// Where a device call will run, as validation found it.
struct StreamInfo {
  int device = 0;
  StreamView stream{};
  unsigned long long stream_id = 0;   // CUDA's IDs, which unlike handles are never reused.
  unsigned long long capture_id = 0;  // 0 unless the stream is being captured in a graph.

  bool is_captured() const { return capture_id != 0; }
};

// Only the two ranks of a pair know their count in an alltoallv, so it is described as sends and
// receives. Some routes run it as a whole.
enum class ExchangeKind : uint8_t { messages, alltoallv };

struct Exchange {
  std::span<const P2pOp> ops;
  ExchangeKind kind;
};

// The device side of one communicator. One thread at a time.
class Engine {
 public:
  // Throws `unsupported` in a build without CUDA.
  static std::unique_ptr<Engine> make(HostComm& host_comm, P2pEngine& host_p2p);
  virtual ~Engine() = default;
  // Waits for the queued calls. No call may follow. The destructor can wait for the whole GPU.
  virtual void finish() = 0;
  // In a failed communicator, from any thread: waits until the GPU has let go of the calls'
  // buffers.
  virtual void release_buffers() = 0;
  // From any thread: adds to the Recorder the replays that only the GPU has counted.
  virtual void collect_replay_counts() = 0;

  // Each call is validated first, and then run with the result. Validation throws
  // `invalid_argument` or `unsupported` if the call cannot run, and has no effect that other ranks
  // could notice. `device` is unknown for a call with no data.

  virtual StreamInfo validate(std::optional<int> device, StreamView stream) = 0;
  virtual Work run(const StreamInfo& where, const Call& call, const Plan& plan,
                   const Options& options) = 0;
  virtual Work run_batch(const StreamInfo& where, const Call& call, const Plan& plan,
                         const Options& options) = 0;
  // `allreduce_rms_norm` or `alltoallv_dynamic`.
  virtual Work run_model_call(const StreamInfo& where, const Call& call, const Plan& plan,
                              const Options& options) = 0;
  // Both fill in `region`.
  virtual void allocate(const StreamInfo& where, const Call& call, Region& region) = 0;
  virtual void register_memory(const StreamInfo& where, const Call& call, Region& region) = 0;

  virtual StreamInfo validate_exchange(std::optional<int> device, StreamView stream,
                                       std::span<const P2pOp> ops, ExchangeKind kind) = 0;
  virtual Work exchange(const StreamInfo& where, std::span<const P2pOp> ops,
                        const Options& options) = 0;
  virtual Work alltoallv(const StreamInfo& where, const Call& call, std::span<P2pOp> ops,
                         const Options& options) = 0;

  virtual StreamInfo validate_replicas(std::span<const ReplicaStream> replica_streams) = 0;
  virtual Work run_replicas(const StreamInfo& where, const Call& call, const Plan& plan,
                            std::span<const ReplicaStream> replica_streams,
                            const Options& options) = 0;

  virtual void validate_devices(std::span<const int> devices) = 0;
  virtual void prepare(const Call& call, std::span<const int> devices) = 0;

  // Both are collective, and do nothing if the state is as asked. Device calls in between are
  // refused.
  virtual void suspend(const Call& call) = 0;
  virtual void resume(const Call& call) = 0;
};

}  // namespace tutti::cuda
