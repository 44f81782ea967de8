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
  using Handle = c10::intrusive_ptr<c10d::Work>;
  using Lists = std::vector<Tensors>;
  using Rows = std::vector<int64_t>;

  Backend(Communicator comm, std::chrono::milliseconds timeout, std::vector<int> global_ranks);
  ~Backend() override;

  // collectives.cc
  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return allreduce(tensors, opts);  // Which refuses them.
  }
  Handle allreduce_coalesced(Tensors& tensors,
                             const c10d::AllreduceCoalescedOptions& opts) override;
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& opts) override;
  Handle allgather(Lists& outs, Tensors& ins, const c10d::AllgatherOptions& opts) override;
  Handle _allgather_base(at::Tensor& out, at::Tensor& in,
                         const c10d::AllgatherOptions& opts) override;
  Handle allgather_coalesced(Lists& outs, Tensors& ins,
                             const c10d::AllgatherOptions& opts) override;
  Handle allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                         const c10d::AllgatherOptions& opts) override;
  Handle gather(Lists& outs, Tensors& ins, const c10d::GatherOptions& opts) override;
  Handle scatter(Tensors& outs, Lists& ins, const c10d::ScatterOptions& opts) override;
  Handle reduce_scatter(Tensors& outs, Lists& ins, const c10d::ReduceScatterOptions& opts) override;
  Handle _reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                              const c10d::ReduceScatterOptions& opts) override;
  Handle reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                         const c10d::ReduceScatterOptions& opts) override;
  Handle alltoall_base(at::Tensor& out, at::Tensor& in, Rows& out_rows, Rows& in_rows,
                       const c10d::AllToAllOptions& opts) override;
  Handle alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& opts) override;
  Handle barrier(const c10d::BarrierOptions& opts) override;

  // messages.cc
  Handle send(Tensors& tensors, int peer, int tag) override;
  Handle recv(Tensors& tensors, int peer, int tag) override;
  Handle recvAnysource(Tensors& tensors, int tag) override;
  bool supportsCoalescing() const override { return true; }
  void startCoalescing() override;
  Handle endCoalescing() override;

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
  uint64_t getSequenceNumberForGroup() override { return link_->comm()->counters().calls; }
  c10d::ErrorType getError() override;
  void abort() override { link_->abort(); }
  void shutdown() override { link_->close(); }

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

  Handle launch(Launch launch, const std::function<void(Context&)>& body);
  template <class Opts>
  Handle collective(c10d::OpType type, const char* title, const at::Tensor& first, Tensors outputs,
                    const Opts& opts, const std::function<void(Context&)>& body);
  c10::Stream fork_stream(c10::Device device);
  // Runs `call`, which blocks if it is the first on the device with one of `peers`.
  void meeting(const Context& context, const std::vector<int>& peers,
               const std::function<void()>& call);
  Handle post(const Message& message);
  Handle exchange(const std::vector<Message>& messages, c10::Device device,
                  const std::vector<c10::intrusive_ptr<Request>>& earlier);

  std::shared_ptr<Link> link_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::mutex mutex_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
  std::set<int> met_;  // Peers, and kEverybody for collectives.
  static constexpr int kEverybody = -1;
  std::map<std::thread::id, Batch> batches_;
  tutti::Work last_on_device_;
};

}  // namespace tutti::pytorch
