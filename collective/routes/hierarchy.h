#pragma once

#include <array>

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
// cut into passes, each of which takes a fragment of it through the stages. Where the stages can
// overlap, one pass is between hosts while the host finishes the one before and begins the next.
class Hierarchy {
 public:
  // How many passes are open at once where the stages overlap.
  static constexpr int kOverlappedPasses = 2;

  // Runs the stages, in order. No stage is empty.
  class Stages {
   public:
    // Among the ranks of this host.
    virtual void intra_node(const Call& call, const Plan& plan) = 0;
    // Among `plan.team`, which has one rank of each host.
    virtual void inter_node(const Call& call, const Plan& plan) = 0;
    virtual void copy(std::byte* to, const std::byte* from, size_t bytes) = 0;
    // Each open pass has a `slot` of its own.
    virtual std::byte* scratch(size_t bytes, int slot) = 0;

    // For stages that overlap: `inter_node` in the background, behind those started earlier. The
    // result is for `await_inter_node`, which throws if the stage has failed. It is 0 if the stage
    // ran in turn after all, and is then not awaited.
    virtual uint64_t start_inter_node(const Call& call, const Plan& plan) = 0;
    virtual void await_inter_node(uint64_t id) = 0;
    // While an exception is being handled: returns once no started stage uses the buffers.
    virtual void abandon() = 0;

   protected:
    ~Stages() = default;
  };

  struct Limits {
    size_t shard;    // The most that a rank sends between hosts in one pass.
    size_t scratch;  // The most that it asks of `Stages::scratch` for one slot.
    // The least to which `shard` is cut so that the stages overlap. 0 if they cannot.
    size_t min_overlapped_shard = 0;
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
  // A fragment on its way through the stages.
  struct Pass {
    Plan plan;
    int slot = 0;
    int first_local_rank = 0;  // For a call with parts.
    std::vector<int> team;
    std::vector<size_t> local_bounds;
    std::vector<size_t> host_bounds;
    std::byte* packed = nullptr;  // This host's parts.
    std::byte* own = nullptr;     // What this rank exchanges between hosts.
    uint64_t inter_node_id = 0;
  };

  size_t choose_shard_bytes(size_t bytes_of_rank, size_t most) const;
  void cut_into_shards(const Call& call, const Plan& plan);
  void cut_into_parts(const Call& call, const Plan& plan);
  Pass& open_pass(const Call& call, const Plan& fragment);
  void finish_oldest(const Call& call);

  void begin_shards(const Call& call, Pass& pass, int fragment, int shards);
  void finish_shards(const Call& call, const Pass& pass);
  int team_of(const Pass& pass, int local_rank) const;
  Range part_at(const Pass& pass, int host, int local_rank) const;
  template <class Visit>
  void for_each_part(Pass& pass, Visit visit) const;
  void begin_parts(const Call& call, Pass& pass);
  void finish_parts(const Call& call, Pass& pass);

  void intra_node(const Call& call, const Plan& plan, CollShape shape, const std::byte* in,
                  std::byte* out);
  void inter_node(const Call& call, Pass& pass, CollShape shape, const std::byte* in,
                  std::byte* out);
  int local_size() const { return static_cast<int>(hosts_[host_].size()); }

  const Hosts& hosts_;
  int host_;
  int local_rank_;
  Stages& stages_;
  Limits limits_;
  std::array<Pass, kOverlappedPasses> passes_;

  // Of the current call.
  bool overlaps_ = false;
  int opened_ = 0;
  int finished_ = 0;
};

}  // namespace tutti
