// Several GPUs on each of several hosts: they combine their data on the GPUs, and each rank stages
// only its share of it.

#include "core/thresholds.h"
#include "cuda/routes/route.h"

namespace tutti::cuda {
namespace {

class TieredRoute final : public DeviceRoute, private Hierarchy::Stages {
 public:
  TieredRoute(const Setup& setup, RouteKind within)
      : reproducible_(setup.group.settings().reproducible),
        blocks_(most_blocks(setup.device, setup.group.settings(), 2)),
        scratch_bytes_(round_up(setup.scratch_bytes / 4, Budget::kPage)),
        // Long shares, since the pipeline of chunks runs dry after each.
        hierarchy_(setup.group.hosts(), setup.group.rank(), *this,
                   {16 * tuning.share_bytes, std::min(scratch_bytes_, 4 * tuning.share_bytes)}),
        between_(make_staged_route(setup)) {
    std::vector<Site> sites;
    for (const int rank : setup.group.hosts().around(setup.group.rank()))
      sites.push_back(setup.sites[rank]);
    const Setup local{setup.group.local(), setup.call, setup.lane,
                      setup.device,        sites,      setup.scratch_bytes - scratch_bytes_};
    setup.together([&] { scratch_.emplace(setup.device, scratch_bytes_); });
    setup.together([&] {
      if (within == RouteKind::peer) within_ = make_peer_route(local);
      if (within == RouteKind::shared_gpu) within_ = make_shared_gpu_route(local);
    });
  }

  void enqueue(const Call& call, const Plan& plan, const Slot& slot) override {
    if (!Hierarchy::serves(plan, reproducible_)) return between_->enqueue(call, plan, slot);
    slot_ = slot.without_ticket();
    hierarchy_.run(call, plan);
    slot.finish();
  }

 private:
  void within(const Call& call, const Plan& plan) override {
    if (within_) return within_->enqueue(call, plan, slot_);
    queue_adjusted_copy(plan.out, plan.in, plan.bytes, plan.reduction, plan.factor, blocks_,
                        slot_.stream);
  }
  void between(const Call& call, const Plan& plan) override {
    between_->enqueue(call, plan, slot_);
  }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    queue_copy(to, from, bytes, slot_.stream);
  }
  std::byte* scratch(size_t /*bytes*/) override { return scratch_->data(); }

  bool reproducible_;
  unsigned blocks_;
  size_t scratch_bytes_;
  Hierarchy hierarchy_;
  Slot slot_{};
  std::optional<DeviceMemory> scratch_;
  std::unique_ptr<DeviceRoute> between_;
  std::unique_ptr<DeviceRoute> within_;  // None for a rank alone on its host.
};

}  // namespace

std::unique_ptr<DeviceRoute> make_tiered_route(const Setup& setup, RouteKind within) {
  return std::make_unique<TieredRoute>(setup, within);
}

}  // namespace tutti::cuda
