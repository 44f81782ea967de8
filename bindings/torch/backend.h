#pragma once

#include <map>
#include <set>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "memory_pool.h"
#include "request.h"

namespace tutti::pytorch {

// torch 2.11 deep-copies a backend's options for a split, but its own class cannot be copied.
struct GroupOptions final : c10d::Backend::Options {
  explicit GroupOptions(const c10d::Backend::Options& plain) : c10d::Backend::Options(plain) {}
  // NOLINTNEXTLINE(modernize-use-override): only later releases have it.
  c10::intrusive_ptr<c10d::Backend::Options> clone() const {
    return c10::make_intrusive<GroupOptions>(*this);
  }
};

// One process group, for CPU and CUDA tensors alike.
class Backend final : public c10d::Backend {
 public:
  using Ptr = c10::intrusive_ptr<Backend>;
  using BasePtr = c10::intrusive_ptr<c10d::Backend>;
  using WorkPtr = c10::intrusive_ptr<c10d::Work>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;
  using Lists = std::vector<Tensors>;
  using SplitSizes = std::vector<int64_t>;

  // Of no use before `connect`, `join` or `reconfigure`. The ranks of the default group are the
  // global ones.
  Backend(StorePtr store, int rank, int size, const Options& options, bool is_default,
          bool has_gpu);
  ~Backend() override;

  // groups.cc
  void connect();  // Through the store, as a job of its own.
  void join(Backend& default_group);
  bool supportsSplitting() const override { return true; }
  BasePtr split(const StorePtr& store, const std::vector<int>& ranks,
                const c10::intrusive_ptr<Options>& opts) override;
  BasePtr merge(const StorePtr& store, const c10::intrusive_ptr<Options>& opts, const int& rank,
                const int& size) override;

  // recovery.cc
  bool supportsShrinking() const override { return true; }
  BasePtr shrink(const std::vector<int64_t>& excluded, int flags,
                 const c10::intrusive_ptr<Options>& opts) override;
  // Agrees on who is left. Returns their group, and their ranks in this one.
  std::pair<Ptr, std::vector<int>> shrink_to_survivors();
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override;
  WorkPtr reconfigure(const c10d::ReconfigureOptions& opts) override;
#endif

  // collectives.cc
  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) override {
    return allreduce(tensors, opts);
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
  void monitoredBarrier(const c10d::BarrierOptions& opts, bool wait_all_ranks) override;

  // operators.cc. Empty `counts` mean equal parts.
  WorkPtr allreduce_rms_norm(const at::Tensor& in, const at::Tensor& residual,
                             const at::Tensor& weight, const at::Tensor& out, float epsilon);
  WorkPtr alltoallv_dynamic(const at::Tensor& in, const at::Tensor& out,
                            const at::Tensor& in_counts, const at::Tensor& out_counts);
  WorkPtr compressed_allreduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                               Compression format, bool async);
  WorkPtr compressed_reduce_scatter(const at::Tensor& in, const at::Tensor& out,
                                    const std::vector<size_t>& counts, const c10d::ReduceOp& op,
                                    Compression format, bool async);
  WorkPtr compressed_allgather(const at::Tensor& in, const at::Tensor& out,
                               const std::vector<size_t>& counts, Compression format, bool async);
  WorkPtr compressed_broadcast(const at::Tensor& tensor, int root, Compression format);

  // p2p.cc
  WorkPtr send(Tensors& tensors, int peer, int tag) override;
  WorkPtr recv(Tensors& tensors, int peer, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;
  // Only device messages need a batch. Without one, batch_isend_irecv returns a Work for each.
  bool supportsCoalescing() const override { return has_gpu_; }
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // backend.cc
  const std::string getBackendName() const override { return "tutti"; }
  c10::intrusive_ptr<Options> getBackendOptions() override { return options_; }
  c10::intrusive_ptr<GroupOptions> group_options() const { return options_; }
  void setTimeout(milliseconds timeout) override { options_->timeout = timeout; }
  void setGroupUid(const std::string& name) override;
  void eagerConnectSingleDevice(at::Device device) override;
  void setSequenceNumberForGroup() override {}  // The numbers always start at 0.
  uint64_t getSequenceNumberForGroup() override { return sequence_; }
  c10d::ErrorType getError() override;
  bool supportsTensorAlloc(c10::DeviceIndex /*index*/) override { return true; }
  at::Tensor allocateTensor(long count, at::TensorOptions options) override;
  void enableCollectivesTiming() override { is_timed_ = true; }
  void registerOnCompletionHook(
      std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) override;
  void waitForPendingWorks() override;
  // The counters, and the global rank of each entry of `waited`.
  std::pair<Counters, std::vector<int>> counters();
  void abort() override;
  void shutdown() override;
#ifdef C10D_BACKEND_HAS_HOOKS
  bool supportsAbortHooks() const override;
  void registerAbortHook(int64_t id, c10d::AbortHook hook) override;
  void unregisterAbortHook(int64_t id) override;
#endif

  // Only later releases of torch have these to override, and no macro tells which.
  // NOLINTBEGIN(modernize-use-override)
  WorkPtr gather_into_tensor(at::Tensor& out, at::Tensor& in, const c10d::GatherOptions& opts);
  void addEphemeralTimeout(const milliseconds& timeout);
  bool collectivesTimingEnabled() const { return is_timed_; }
  // NOLINTEND(modernize-use-override)

 private:
  // Checks a call's arguments, and adds its steps. It makes no tutti call itself.
  using Body = std::function<void(Request&)>;
  struct Message {
    at::Tensor tensor;
    bool sending;
    int peer;
    int tag;
  };
  // The calls between startCoalescing and endCoalescing.
  struct Batch {
    std::vector<Message> device_messages;  // They wait for the end.
    std::vector<Request::Ptr> started;
  };
  // Whom a device call talks to. The first call with a peer blocks while the two ranks connect.
  struct DeviceRoute {
    Order order = Order::device;
    int stream = kCollectives;  // Which side stream; for a lone message, its peer.
    std::vector<int> peers{kCollectives};
    bool always_blocks = false;
  };
  static constexpr int kCollectives = -2;
  static constexpr int kBatches = -3;
  struct AbortHooks {
    std::mutex mutex;
    std::map<int64_t, std::shared_ptr<const std::function<void()>>> by_id;
  };

  // groups.cc
  // Null before the group has connected.
  std::shared_ptr<CommHandle> find_handle() const;
  std::shared_ptr<CommHandle> handle() const;
  Names names_with(std::vector<int> global_ranks) const;
  Ptr make_child(StorePtr store, int rank, int size, const Options& options, bool is_default) const;
  void open(std::shared_ptr<Job> job, const Members& parent, const std::vector<int>& job_ranks,
            std::vector<int> global_ranks);
  // The same, but a failure is still a tutti::Error.
  void open_handle(std::shared_ptr<Job> job, const Members& parent,
                   const std::vector<int>& job_ranks, const Names& names);
  void connect_through(const StorePtr& store, milliseconds timeout);

  // recovery.cc
  Members agree_on_survivors();
  Ptr open_shrunk(std::shared_ptr<Job> job, const Members& kept, milliseconds timeout);
  Ptr go_on_with(const Members& survivors, milliseconds timeout);

  // backend.cc
  Request::Ptr make_request(Request::Description description);
  void on_started(const Request::Ptr& request);
  tutti::Work last_on_device() const;
  c10::Stream fork_stream(c10::Device device, int key);
  void launch_on_device(const Request::Ptr& request, bool async, const DeviceRoute& route,
                        const Body& body);
  WorkPtr launch_collective(Request::Description description, const DeviceRoute& route,
                            const Body& body);

  // collectives.cc
  template <class Opts>
  WorkPtr collective(c10d::OpType type, const char* title, const Tensors& inputs, Tensors outputs,
                     const Opts& opts, const Body& body, const DeviceRoute& route);
  DeviceRoute pairwise_route() const;
  WorkPtr barrier_among_device_calls(const c10d::BarrierOptions& opts);

  // operators.cc
  WorkPtr launch_operator(const char* title, const at::Tensor& in, Tensors outputs, bool async,
                          const Body& body);

  // p2p.cc
  WorkPtr post(const Tensors& tensors, bool sending, int peer, int tag);
  WorkPtr post_on_host(const Message& message);
  WorkPtr exchange_on_device(const std::vector<Message>& messages, c10::Device device,
                             const std::vector<Request::Ptr>& earlier);

  const StorePtr store_;
  const c10::intrusive_ptr<GroupOptions> options_;
  const bool is_default_;
  const bool has_gpu_;
  const std::string member_name_;  // The handle for `reconfigure`.
  const std::shared_ptr<AbortHooks> abort_hooks_ = std::make_shared<AbortHooks>();
  // These three publish nothing.
  std::atomic<uint64_t> sequence_{0};
  std::atomic<bool> is_timed_{false};
  const std::shared_ptr<std::atomic<int64_t>> extra_ms_ = std::make_shared<std::atomic<int64_t>>(0);

  // What belongs to one set of ranks, and starts anew after `reconfigure`.
  struct Connection {
    std::shared_ptr<CommHandle> handle;
    std::set<std::pair<Order, int>> device_peers;
    std::optional<c10::Device> prepared;  // By eagerConnectSingleDevice.
    tutti::Work last_on_device;
    std::shared_ptr<MemoryPool> host_pool = std::make_shared<MemoryPool>();
    std::shared_ptr<MemoryPool> device_pool = std::make_shared<MemoryPool>();
    std::shared_ptr<Job> survivors;  // Of a group other than the default one, in a shrink.
  };
  mutable std::mutex mutex_;  // Guards the members below.
  Connection connection_;
  std::map<std::pair<c10::DeviceIndex, int>, c10::Stream> streams_;
  std::map<std::thread::id, Batch> batches_;
  std::set<int64_t> used_uuids_;
  int64_t unclaimed_extra_ms_ = 0;  // The part of `extra_ms_` that the next call will end.
};

}  // namespace tutti::pytorch
