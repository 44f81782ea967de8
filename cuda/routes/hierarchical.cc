// Several GPUs on each of several hosts: they combine their data on the GPUs, and each rank stages
// only its shard of it. collective/routes/hierarchy.h has the stages.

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
                    std::min(scratch_bytes_, thresholds.hierarchy_scratch_bytes)}),
        inter_node_(make_staged_route(setup)) {
    std::vector<GpuPeerInfo> peer_infos;
    for (const int rank : setup.host_comm.hosts().local_ranks(setup.host_comm.rank()))
      peer_infos.push_back(setup.peer_infos[rank]);
    const SetupContext local{{setup.host_comm.local(), setup.call},
                             setup.queue,
                             setup.device,
                             peer_infos,
                             setup.scratch_bytes - scratch_bytes_};
    setup.on_all_ranks([&] { scratch_.emplace(setup.device, scratch_bytes_); });
    setup.on_all_ranks([&] {
      if (intra_node == RouteKind::peer) intra_node_ = make_peer_route(local);
      if (intra_node == RouteKind::shared_gpu) intra_node_ = make_shared_gpu_route(local);
    });
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    if (!Hierarchy::serves(plan, reproducible_)) return inter_node_->enqueue(call, plan, stream_op);
    plan.log_dispatch(call, {name(RouteKind::staged), Hierarchy::kName});
    stream_op_ = stream_op.without_completion();
    hierarchy_.run(call, plan);
    stream_op.signal_completion();
  }

 private:
  void intra_node(const Call& call, const Plan& plan) override {
    if (intra_node_) return intra_node_->enqueue(call, plan, stream_op_);
    queue_adjusted_copy(plan.out, plan.in, plan.bytes, plan.reduction, plan.factor, blocks_,
                        stream_op_.stream);
  }
  void inter_node(const Call& call, const Plan& plan) override {
    inter_node_->enqueue(call, plan, stream_op_);
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    queue_copy(to, from, bytes, stream_op_.stream);
  }
  std::byte* scratch(size_t /*bytes*/, int /*slot*/) override { return scratch_->data(); }

  bool reproducible_;
  unsigned blocks_;
  size_t scratch_bytes_;
  Hierarchy hierarchy_;
  StreamOp stream_op_{};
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
