#pragma once

#include "collective/progress.h"
#include "collective/routes/hierarchy.h"
#include "collective/routes/network_route.h"

namespace tutti {

// The stages of a hierarchical call on host memory. Those within the host run on the caller's
// thread. Where they overlap with those between hosts, the latter run on a thread of their own.
class HostHierarchy final : public HostRoute, private Hierarchy::Stages {
 public:
  HostHierarchy(const Hosts& hosts, int rank, HostRoute& local, NetworkRoute& network,
                const std::shared_ptr<Health>& health);

  void run(const Call& call, const Plan& plan) override { hierarchy_.run(call, plan); }

 private:
  void intra_node(const Call& call, const Plan& plan) override { local_.run(call, plan); }
  void inter_node(const Call& call, const Plan& plan) override { network_.run(call, plan); }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    copy_bytes(to, from, bytes);
  }
  std::byte* scratch(size_t bytes, int slot) override;
  uint64_t start_inter_node(const Call& call, const Plan& plan) override {
    return background_.submit(network_, call, plan);
  }
  void await_inter_node(uint64_t id) override;
  void abandon() override;

  HostRoute& local_;
  NetworkRoute& network_;
  Health& health_;
  Hierarchy hierarchy_;
  std::array<std::vector<std::byte>, Hierarchy::kOverlappedPasses> scratch_;
  Progress background_;
};

}  // namespace tutti
