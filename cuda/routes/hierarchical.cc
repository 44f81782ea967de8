// Several GPUs on each of several hosts: they combine their data on the GPUs, and each rank stages
// only its shard of it. collective/routes/hierarchy.h has the stages.
//
// In a long call the stages overlap: those between hosts run on a stream of their own. The two
// streams wait for each other on pinned words, which unlike events give up a time slice. In a
// graph they run in turn, since CUDA may run its branches in an order that the other ranks do not.

#include "core/thresholds.h"
#include "cuda/routes/route.h"

namespace tutti::cuda {
namespace {

class HierarchicalRoute final : public DeviceRoute, private Hierarchy::Stages {
 public:
  HierarchicalRoute(const SetupContext& setup, RouteKind intra_node)
      : reproducible_(setup.host_comm.settings().reproducible),
        blocks_(max_blocks_for(setup.device, setup.host_comm.settings(), 2)),
        scratch_bytes_(round_up(setup.scratch_bytes / 4, Budget::kPage)),
        hierarchy_(setup.host_comm.hosts(), setup.host_comm.rank(), *this,
                   {thresholds.device_shard_bytes,
                    std::min(slot_bytes(), thresholds.hierarchy_scratch_bytes),
                    thresholds.min_device_shard_bytes}),
        inter_node_stream_(setup.device),
        inter_node_(make_staged_route(setup)) {
    for (const int rank : setup.host_comm.hosts().local_ranks(setup.host_comm.rank()))
      local_infos_.push_back(setup.peer_infos[rank]);
    const SetupContext local = within_host(setup);
    setup.on_all_ranks([&] {
      scratch_.emplace(setup.device, scratch_bytes_);
      counters_.emplace();
    });
    setup.on_all_ranks([&] {
      if (intra_node == RouteKind::peer) intra_node_ = make_peer_route(local);
      if (intra_node == RouteKind::pinned) intra_node_ = make_pinned_route(local);
      if (intra_node == RouteKind::shared_gpu) intra_node_ = make_shared_gpu_route(local);
    });
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    if (!Hierarchy::serves(plan, reproducible_)) return inter_node_->enqueue(call, plan, stream_op);
    plan.log_dispatch(call, {name(RouteKind::staged), Hierarchy::kName});
    if (stream_op.is_captured()) join_replays(call, stream_op);
    stream_op_ = stream_op.without_completion();
    hierarchy_.run(call, plan);
    stream_op.signal_completion();
  }

  void close(bool has_graphs) override {
    if (intra_node_) intra_node_->close(has_graphs);
  }

  void suspend() override {
    scratch_->unmap();
    if (intra_node_) intra_node_->suspend();
  }
  void resume(const SetupContext& setup) override {
    setup.on_all_ranks([&] { scratch_->map_new(); });
    setup.on_all_ranks([&] {
      if (intra_node_) intra_node_->resume(within_host(setup));
    });
  }

 private:
  SetupContext within_host(const SetupContext& setup) const {
    return {{setup.host_comm.local(), setup.call},
            setup.queue,
            setup.device,
            local_infos_,
            setup.scratch_bytes - scratch_bytes_};
  }

  // A call may give this rank no stage between hosts, and so no task. But the ranks open the
  // communicator for replays together, and keep the same history.
  void join_replays(const Call& call, const StreamOp& stream_op) {
    stream_op.proxy->note_for_history(call);
    if (std::exchange(last_capture_, stream_op.capture_id) == stream_op.capture_id) return;
    stream_op.add_replay_task(
        [call](ReplayProxy& proxy) { proxy.attempt([&] { proxy.comm(call); }); });
  }

  // Of the overlapped stages between hosts, which are numbered from 1.
  struct StageCounters {
    alignas(64) uint64_t ready;  // From the call's stream. Publishes that stage's input.
    alignas(64) uint64_t done;   // From the other stream. Publishes its output.
  };

  size_t slot_bytes() const { return scratch_bytes_ / Hierarchy::kOverlappedPasses; }

  void intra_node(const Call& call, const Plan& plan) override {
    if (intra_node_) return intra_node_->enqueue(call, plan, stream_op_);
    queue_adjusted_copy(plan.out, plan.in, plan.bytes, plan.reduction, plan.factor, blocks_,
                        stream_op_.stream);
  }
  void inter_node(const Call& call, const Plan& plan) override {
    inter_node_->enqueue(call, plan, stream_op_);
  }
  uint64_t start_inter_node(const Call& call, const Plan& plan) override {
    if (stream_op_.is_captured()) {
      inter_node(call, plan);
      return 0;
    }
    StageCounters& counters = **counters_;
    cudaStream_t stream = inter_node_stream_.get();
    StreamMemOps().write(counters.ready, ++started_).queue(stream_op_.stream);
    StreamMemOps().wait(counters.ready, started_).queue(stream);
    inter_node_->enqueue(call, plan, {stream, stream_op_.status, 0});
    StreamMemOps().write(counters.done, started_).queue(stream);
    return started_;
  }
  void await_inter_node(uint64_t id) override {
    StreamMemOps().wait((*counters_)->done, id).queue(stream_op_.stream);
  }
  void abandon() override {
    if (stream_op_.is_captured()) return;
    StreamMemOps().write((*counters_)->done, started_).queue(inter_node_stream_.get());
    await_inter_node(started_);
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    queue_copy(to, from, bytes, stream_op_.stream);
  }
  std::byte* scratch(size_t /*bytes*/, int slot) override {
    return scratch_->data() + slot * slot_bytes();
  }

  bool reproducible_;
  unsigned blocks_;
  size_t scratch_bytes_;
  Hierarchy hierarchy_;
  Stream inter_node_stream_;
  std::vector<GpuPeerInfo> local_infos_;
  StreamOp stream_op_{};
  uint64_t started_ = 0;
  unsigned long long last_capture_ = 0;
  std::optional<Pinned<StageCounters>> counters_;
  std::optional<DeviceMemory> scratch_;
  std::unique_ptr<DeviceRoute> inter_node_;
  std::unique_ptr<DeviceRoute> intra_node_;  // None for a rank alone on its host.
};

}  // namespace

std::unique_ptr<DeviceRoute> make_hierarchical_route(const SetupContext& setup,
                                                     RouteKind intra_node) {
  return std::make_unique<HierarchicalRoute>(setup, intra_node);
}

}  // namespace tutti::cuda
