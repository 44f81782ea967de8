#pragma once

#include "collective/hosts.h"
#include "collective/plan.h"

namespace tutti {

// A collective on several hosts, as collectives within each and between them. Each byte crosses to
// a host once, and the host's ranks each carry a share. It serves host and device memory alike.
class Hierarchy {
 public:
  // What runs the pieces, in order. None is empty.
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
    size_t shard;    // The most that a rank carries at a time,
    size_t scratch;  // and asks of `scratch`.
  };

  Hierarchy(const Hosts& hosts, int rank, Stages& stages, Limits limits);

  // Gather, scatter and alltoall send no byte twice anyway, and a fold in rank order cannot be
  // split.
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
