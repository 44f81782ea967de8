#include "collective/routes/host_hierarchy.h"

#include "core/thresholds.h"

namespace tutti {
namespace {

// A shard stays long enough for all stripes, and for a ring's message to each host.
Hierarchy::Limits host_limits(size_t hosts, size_t stripes) {
  return {thresholds.host_shard_bytes,
          thresholds.hierarchy_scratch_bytes / Hierarchy::kOverlappedPasses,
          std::max(stripes * thresholds.stripe_bytes, hosts * thresholds.pipeline_bytes)};
}

}  // namespace

HostHierarchy::HostHierarchy(const Hosts& hosts, int rank, HostRoute& local, NetworkRoute& network,
                             const std::shared_ptr<Health>& health)
    : local_(local),
      network_(network),
      health_(*health),
      hierarchy_(hosts, rank, *this, host_limits(hosts.count(), network.max_stripes())),
      background_(health, nullptr, Hierarchy::kOverlappedPasses) {}

std::byte* HostHierarchy::scratch(size_t bytes, int slot) {
  if (scratch_[slot].size() < bytes) scratch_[slot].resize(bytes);
  return scratch_[slot].data();
}

void HostHierarchy::await_inter_node(uint64_t id) {
  background_.await(id);
  health_.check();
}

void HostHierarchy::abandon() {
  health_.fail(current_error());  // Which ends the background thread's waits.
  background_.drain();
}

}  // namespace tutti
