#include "collective/routes/hierarchy.h"

#include "core/thresholds.h"

namespace tutti {
namespace {

using enum Role;

// The local rank that sends this shard between hosts. Where a host has more ranks than there are
// shards, the owners rotate from fragment to fragment. They rise with the shard's index, because a
// reduce-scatter lays its parts out in rank order.
int shard_owner(size_t local_size, int fragment, int shards, int shard) {
  const auto first = static_cast<int>(static_cast<size_t>(fragment) * shards % local_size);
  const int wrapped = std::max(0, first + shards - static_cast<int>(local_size));
  return shard < wrapped ? shard : first + shard - wrapped;
}

CollShape by_parts(Role from, Role to, const std::vector<size_t>& bounds, int root = 0) {
  CollShape shape{.from = from, .to = to, .root = root, .bounds = bounds.data()};
  for (size_t part = 1; part < bounds.size(); ++part)
    shape.bytes = std::max(shape.bytes, bounds[part] - bounds[part - 1]);
  return shape;
}

}  // namespace

Hierarchy::Hierarchy(const Hosts& hosts, int rank, Stages& stages, Limits limits)
    : hosts_(hosts),
      host_(hosts.host_of(rank)),
      local_rank_(hosts.local_rank_of(rank)),
      stages_(stages),
      limits_(limits),
      team_(hosts.count()),
      local_bounds_(local_size() + 1),
      host_bounds_(hosts.count() + 1) {}

// A rank's factor applies within its host, and an average is completed between hosts.
void Hierarchy::intra_node(const Call& call, const Plan& plan, CollShape shape, const std::byte* in,
                           std::byte* out) {
  shape.unit = plan.unit;
  shape.ranks = local_size();
  Plan stage{shape, in, out};
  stage.dispatch_log = plan.dispatch_log;
  if (shape.reduces()) {
    stage.reduction = plan.reduction.partial(hosts_.max_local_size());
    stage.factor = plan.factor;
  }
  if (stage.bytes > 0) stages_.intra_node(call, stage);
}

void Hierarchy::inter_node(const Call& call, const Plan& plan, CollShape shape, const std::byte* in,
                           std::byte* out) {
  shape.unit = plan.unit;
  shape.ranks = hosts_.count();
  Plan stage = plan.step_on(shape, in, out);
  stage.factor = 1;
  stage.reduction = plan.reduction.after(plan.reduction.partial(hosts_.max_local_size()));
  stage.team = {team_, host_};
  if (stage.bytes > 0) stages_.inter_node(call, stage);
}

void Hierarchy::run(const Call& call, const Plan& plan) {
  const size_t fewest = hosts_.min_local_size();
  if (plan.has_parts()) {
    const size_t chunk_bytes = CollShape::chunk_bytes_for(limits_.scratch, fewest * hosts_.count());
    for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
      for (int local_rank = 0; local_rank < hosts_.max_local_size();
           local_rank += hosts_.min_local_size())
        run_parts(call, plan.subrange({at, Range::clip(plan.bytes, at, chunk_bytes)}), local_rank);
    }
    return;
  }
  const size_t shards = std::clamp<size_t>(plan.bytes / thresholds.min_shard_bytes, 1, fewest);
  const size_t shard = plan.to == root ? std::min(limits_.shard, limits_.scratch) : limits_.shard;
  for (size_t at = 0, fragment = 0; at < plan.bytes; at += shards * shard) {
    run_shards(call, plan.subrange({at, Range::clip(plan.bytes, at, shards * shard)}),
               static_cast<int>(fragment++), static_cast<int>(shards));
  }
}

// Allreduce, reduce and broadcast: the vector is cut into shards, each with a team of its own.
void Hierarchy::run_shards(const Call& call, const Plan& plan, int fragment, int shards) {
  int next = 0;
  for (int local_rank = 0; local_rank < local_size(); ++local_rank) {
    local_bounds_[local_rank + 1] = local_bounds_[local_rank];
    if (next == shards || shard_owner(local_size(), fragment, shards, next) != local_rank) continue;
    for (int host = 0; local_rank == local_rank_ && host < hosts_.count(); ++host)
      team_[host] = hosts_[host][shard_owner(hosts_[host].size(), fragment, shards, next)];
    local_bounds_[local_rank + 1] += Range{0, plan.bytes}.shard(next++, shards, kCacheLine).size;
  }
  const size_t size = local_bounds_[local_rank_ + 1] - local_bounds_[local_rank_];
  std::byte* own = plan.to == root ? stages_.scratch(std::max<size_t>(size, 1))
                                   : plan.out + local_bounds_[local_rank_];
  const int root_host = hosts_.host_of(plan.root);
  const int root_local_rank = hosts_.local_rank_of(plan.root);
  // In a broadcast, the root gives its own host the whole vector, and no allgather is needed there.
  const bool has_all = !plan.reduces() && host_ == root_host;

  if (plan.reduces()) intra_node(call, plan, by_parts(all, owner, local_bounds_), plan.in, own);
  if (has_all)
    intra_node(call, plan, {.from = root, .root = root_local_rank, .bytes = plan.bytes}, plan.in,
               plan.out);
  inter_node(call, plan, {.from = plan.from, .to = plan.to, .root = root_host, .bytes = size}, own,
             own);
  if (plan.to == all ? !has_all : host_ == root_host) {
    intra_node(call, plan,
               by_parts(owner, plan.to, local_bounds_, plan.to == root ? root_local_rank : 0), own,
               plan.out);
  }
}

// Allgather and reduce-scatter: the ranks with the same local rank on all hosts are a team, and
// their parts are packed side by side. One pass serves as many teams as the smallest host has
// ranks, from `first_local_rank` on. A host that lacks a team's local rank lends it another rank.
void Hierarchy::run_parts(const Call& call, const Plan& plan, int first_local_rank) {
  // The team that a rank of this host joins in this pass. One that is left over gets a team with no
  // parts.
  const auto team_of = [&](int local_rank) {
    const int ahead = (local_rank + local_size() - first_local_rank % local_size()) % local_size();
    return ahead < hosts_.min_local_size() ? first_local_rank + ahead : hosts_.max_local_size();
  };
  const auto part_at = [&](int host, int local_rank) {
    return local_rank < std::ssize(hosts_[host]) ? plan.part(hosts_[host][local_rank]) : Range{};
  };
  // Calls `visit(part, where it is packed)` for the parts of all teams of this pass.
  const auto for_each_part = [&](auto visit) {
    size_t packed = 0;
    for (int local_rank = 0; local_rank < local_size(); ++local_rank) {
      for (int host = 0; host < hosts_.count(); ++host) {
        const Range part = part_at(host, team_of(local_rank));
        if (part.size > 0) visit(part, std::exchange(packed, packed + part.size));
      }
      local_bounds_[local_rank + 1] = packed;
    }
  };
  for_each_part([](Range, size_t) {});
  for (int host = 0; host < hosts_.count(); ++host) {
    team_[host] = hosts_[host][team_of(local_rank_) % hosts_[host].size()];
    host_bounds_[host + 1] = host_bounds_[host] + part_at(host, team_of(local_rank_)).size;
  }
  std::byte* packed = stages_.scratch(local_bounds_.back());
  std::byte* own = packed + local_bounds_[local_rank_];

  if (plan.reduces()) {
    for_each_part(
        [&](Range part, size_t at) { stages_.copy(packed + at, plan.in + part.begin, part.size); });
    intra_node(call, plan, by_parts(all, owner, local_bounds_), packed, own);
    inter_node(call, plan, by_parts(all, owner, host_bounds_), own, plan.out);
  } else {
    inter_node(call, plan, by_parts(owner, all, host_bounds_), plan.in, own);
    intra_node(call, plan, by_parts(owner, all, local_bounds_), own, packed);
    for_each_part([&](Range part, size_t at) {
      stages_.copy(plan.out + part.begin, packed + at, part.size);
    });
  }
}

}  // namespace tutti
