#pragma once

#include "collective/hosts.h"
#include "collective/plan.h"

namespace tutti {

// Runs a collective on several hosts as intra-node and inter-node collectives, on host and device
// memory alike. An allreduce has three stages:
//
//   1. intra-node reduce-scatter: each local rank gets the host's sum of one shard;
//   2. inter-node allreduce of that shard, in a team that has its owner on every host;
//   3. intra-node allgather.
//
// So each byte reaches a host once, and the host's ranks divide the network traffic. A long call is
// cut into fragments, which go through the stages one after the other.
class Hierarchy {
 public:
  // Runs the stages, in order. No stage is empty.
  class Stages {
   public:
    // Among the ranks of this host.
    virtual void intra_node(const Call& call, const Plan& plan) = 0;
    // Among `plan.team`, which has one rank of each host.
    virtual void inter_node(const Call& call, const Plan& plan) = 0;
    virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
    virtual std::byte* scratch(size_t bytes) = 0;

   protected:
    ~Stages() = default;
  };

  struct Limits {
    size_t shard;    // The most that a rank sends between hosts in one fragment.
    size_t scratch;  // The most that it asks of `Stages::scratch`.
  };

  // As an algorithm, in traces and the debug log.
  static constexpr const char* kName = "hierarchical";

  Hierarchy(const Hosts& hosts, int rank, Stages& stages, Limits limits);

  // Gather, scatter and alltoall send no byte twice anyway, and a reduction in rank order cannot be
  // split by host.
  static bool serves(const Plan& plan, bool reproducible) {
    if (plan.reduces()) return !reproducible && plan.function == nullptr;
    return plan.to == Role::all;
  }
  void run(const Call& call, const Plan& plan);

 private:
  void run_shards(const Call& call, const Plan& plan, int fragment, int shards);
  void run_parts(const Call& call, const Plan& plan, int first_local_rank);
  void intra_node(const Call& call, const Plan& plan, CollShape shape, const std::byte* in,
                  std::byte* out);
  void inter_node(const Call& call, const Plan& plan, CollShape shape, const std::byte* in,
                  std::byte* out);
  int local_size() const { return static_cast<int>(hosts_[host_].size()); }

  const Hosts& hosts_;
  int host_;
  int local_rank_;
  Stages& stages_;
  Limits limits_;
  std::vector<int> team_;
  std::vector<size_t> local_bounds_;
  std::vector<size_t> host_bounds_;
};

}  // namespace tutti
