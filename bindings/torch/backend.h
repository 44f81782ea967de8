#pragma once

#include <map>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "request.h"

namespace tutti::pytorch {

// One process group, for CPU and CUDA tensors alike.
class Backend final : public c10d::Backend {
 public:
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;
  using SplitSizes = std::vector<int64_t>;

  Backend(Communicator comm, std::chrono::milliseconds timeout, std::vector<int> global_ranks);
  ~Backend() override;

  // collectives.cc
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return allreduce(tensors, opts);  // allreduce rejects sparse tensors.
  }
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& opts) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  WorkPtr allgather(Lists& outs, Tensors& ins, const c10d::AllgatherOptions& opts) override;
  WorkPtr _allgather_base(at::Tensor& out, at::Tensor& in,
                          const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_coalesced(Lists& outs, Tensors& ins,
                              const c10d::AllgatherOptions& opts) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::AllgatherOptions& opts) override;
  WorkPtr gather(Lists& outs, Tensors& ins, const c10d::GatherOptions& opts) override;
  WorkPtr scatter(Tensors& outs, Lists& ins, const c10d::ScatterOptions& opts) override;
  WorkPtr reduce_scatter(Tensors& outs, Lists& ins,
                         const c10d::ReduceScatterOptions& opts) override;
  WorkPtr _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                               const c10d::ReduceScatterOptions& opts) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                          const c10d::ReduceScatterOptions& opts) override;
  WorkPtr alltoall_base(at::Tensor& out, at::Tensor& in, SplitSizes& out_rows, SplitSizes& in_rows,
                        const c10d::AllToAllOptions& opts) override;
  WorkPtr alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& opts) override;
  WorkPtr barrier(const c10d::BarrierOptions& opts) override;

  // p2p.cc
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // backend.cc
  const std::string getBackendName() const override { return "tutti"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setTimeout(std::chrono::milliseconds timeout) override { timeout_ = timeout; }
  bool supportsSplitting() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const c10::intrusive_ptr<c10d::Store>& store,
                                          const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& opts) override;
  void eagerConnectSingleDevice(at::Device device) override;
  void setSequenceNumberForGroup() override {}  // tutti numbers its calls itself.
  uint64_t getSequenceNumberForGroup() override { return handle_->comm()->counters().calls; }
  c10d::ErrorType getError() override;
  void abort() override { handle_->abort(); }
  void shutdown() override { handle_->close(); }

 private:
  // What a call's body works with.
  struct Context {
    Communicator& comm;
    Request& request;
    Operands& operands;
    tutti::Options options;
  };
  struct Launch {
    c10d::OpType type;
    const char* title;
    c10::Device device;
    Tensors outputs;
    std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
    bool async = true;
  };
  struct Message {
    at::Tensor tensor;
    bool sending;
    int peer;
    int tag;
  };
  // The calls between startCoalescing and endCoalescing.
  struct Batch {
    std::vector<Message> messages;
    std::vector<c10::intrusive_ptr<Request>> collectives;
  };

  WorkPtr launch(Launch launch, const std::function<void(Context&)>& body);
  template <class Opts>
  WorkPtr collective(c10d::OpType type, const char* title, const at::Tensor& first, Tensors outputs,
                     const Opts& opts, const std::function<void(Context&)>& body);
  c10::Stream fork_stream(c10::Device device);
  // Runs `call`. The first device call with a peer blocks while the two ranks connect, so if any of
  // `peers` is new, `call` runs on another thread and Ctrl-C can end the wait.
  void with_first_connect(const Context& context, const std::vector<int>& peers,
                          const std::function<void()>& call);
  WorkPtr post(const Message& message);
  WorkPtr exchange(const std::vector<Message>& messages, c10::Device device,
                   const std::vector<c10::intrusive_ptr<Request>>& collectives);

  std::shared_ptr<CommHandle> handle_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::mutex mutex_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
  std::set<int> connected_;  // Peers of earlier device calls; kAllRanks for a collective.
  static constexpr int kAllRanks = -1;
  std::map<std::thread::id, Batch> batches_;
  tutti::Work last_on_device_;
};

}  // namespace tutti::pytorch
