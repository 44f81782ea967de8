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
      limits_(limits) {
  for (Pass& pass : passes_) {
    pass.team.resize(hosts.count());
    pass.local_bounds.resize(local_size() + 1);
    pass.host_bounds.resize(hosts.count() + 1);
  }
}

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

void Hierarchy::inter_node(const Call& call, Pass& pass, CollShape shape, const std::byte* in,
                           std::byte* out) {
  const Plan& plan = pass.plan;
  shape.unit = plan.unit;
  shape.ranks = hosts_.count();
  Plan stage = plan.step_on(shape, in, out);
  stage.factor = 1;
  stage.reduction = plan.reduction.after(plan.reduction.partial(hosts_.max_local_size()));
  stage.team = {pass.team, host_};
  if (stage.bytes == 0) return;
  if (overlaps_)
    pass.inter_node_id = stages_.start_inter_node(call, stage);
  else
    stages_.inter_node(call, stage);
}

void Hierarchy::run(const Call& call, const Plan& plan) try {
  opened_ = finished_ = 0;
  plan.has_parts() ? cut_into_parts(call, plan) : cut_into_shards(call, plan);
  while (finished_ < opened_) finish_oldest(call);
} catch (...) {
  stages_.abandon();
  throw;
}

// What a rank sends between hosts in one pass, of `bytes_of_rank` in all. The first stage of the
// first pass and the last stage of the last overlap with nothing, so more passes waste less.
size_t Hierarchy::choose_shard_bytes(size_t bytes_of_rank, size_t most) const {
  if (limits_.min_overlapped_shard == 0) return most;
  const size_t share = round_up(divide_up(bytes_of_rank, thresholds.hierarchy_passes), kCacheLine);
  return std::min(std::max(share, limits_.min_overlapped_shard), most);
}

void Hierarchy::cut_into_shards(const Call& call, const Plan& plan) {
  const size_t shards =
      std::clamp<size_t>(plan.bytes / thresholds.min_shard_bytes, 1, hosts_.min_local_size());
  const size_t most = plan.to == root ? std::min(limits_.shard, limits_.scratch) : limits_.shard;
  const size_t fragment_bytes =
      shards * plan.cut_within(choose_shard_bytes(divide_up(plan.bytes, shards), most));
  overlaps_ = limits_.min_overlapped_shard > 0 && plan.bytes > fragment_bytes;
  for (size_t at = 0, fragment = 0; at < plan.bytes; at += fragment_bytes) {
    Pass& pass = open_pass(call, plan.subrange({at, Range::clip(plan.bytes, at, fragment_bytes)}));
    begin_shards(call, pass, static_cast<int>(fragment++), static_cast<int>(shards));
  }
}

void Hierarchy::cut_into_parts(const Call& call, const Plan& plan) {
  const size_t fewest = hosts_.min_local_size();
  const size_t hosts = hosts_.count();
  const size_t most = CollShape::chunk_bytes_for(limits_.scratch, fewest * hosts);
  const size_t chunk_bytes = plan.cut_within(
      CollShape::chunk_bytes_for(choose_shard_bytes(plan.bytes * hosts, most * hosts), hosts));
  overlaps_ = limits_.min_overlapped_shard > 0 && plan.bytes > chunk_bytes;
  for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
    for (int first = 0; first < hosts_.max_local_size(); first += hosts_.min_local_size()) {
      Pass& pass = open_pass(call, plan.subrange({at, Range::clip(plan.bytes, at, chunk_bytes)}));
      pass.first_local_rank = first;
      begin_parts(call, pass);
    }
  }
}

// All ranks of a host open and finish their passes in the same order, and so run the same
// sequence of intra-node collectives.
Hierarchy::Pass& Hierarchy::open_pass(const Call& call, const Plan& fragment) {
  if (opened_ - finished_ == (overlaps_ ? kOverlappedPasses : 1)) finish_oldest(call);
  const int index = opened_++ % kOverlappedPasses;
  Pass& pass = passes_[index];
  pass.plan = fragment;
  pass.slot = overlaps_ ? index : 0;
  pass.inter_node_id = 0;
  return pass;
}

void Hierarchy::finish_oldest(const Call& call) {
  Pass& pass = passes_[finished_++ % kOverlappedPasses];
  if (pass.inter_node_id != 0) stages_.await_inter_node(pass.inter_node_id);
  pass.plan.has_parts() ? finish_parts(call, pass) : finish_shards(call, pass);
}

// Allreduce, reduce and broadcast: the vector is cut into shards, each with a team of its own.
void Hierarchy::begin_shards(const Call& call, Pass& pass, int fragment, int shards) {
  const Plan& plan = pass.plan;
  std::vector<size_t>& bounds = pass.local_bounds;
  int next = 0;
  for (int local_rank = 0; local_rank < local_size(); ++local_rank) {
    bounds[local_rank + 1] = bounds[local_rank];
    if (next == shards || shard_owner(local_size(), fragment, shards, next) != local_rank) continue;
    for (int host = 0; local_rank == local_rank_ && host < hosts_.count(); ++host)
      pass.team[host] = hosts_[host][shard_owner(hosts_[host].size(), fragment, shards, next)];
    bounds[local_rank + 1] += Range{0, plan.bytes}.shard(next++, shards, plan.cut_unit()).size;
  }
  const size_t size = bounds[local_rank_ + 1] - bounds[local_rank_];
  pass.own = plan.to == root ? stages_.scratch(std::max<size_t>(size, 1), pass.slot)
                             : plan.out + bounds[local_rank_];
  const int root_host = hosts_.host_of(plan.root);

  if (plan.reduces()) {
    intra_node(call, plan, by_parts(all, owner, bounds), plan.in, pass.own);
  } else if (host_ == root_host) {
    // The root gives its own host the whole vector, so only a compressed one needs an allgather
    // there.
    intra_node(call, plan,
               {.from = root, .root = hosts_.local_rank_of(plan.root), .bytes = plan.bytes},
               plan.in, plan.out);
  }
  inter_node(call, pass, {.from = plan.from, .to = plan.to, .root = root_host, .bytes = size},
             pass.own, pass.own);
}

void Hierarchy::finish_shards(const Call& call, const Pass& pass) {
  const Plan& plan = pass.plan;
  const bool is_root_host = host_ == hosts_.host_of(plan.root);
  const bool needs_shards =
      plan.to == root ? is_root_host : plan.reduces() || plan.is_compressed() || !is_root_host;
  if (!needs_shards) return;
  const int local_root = plan.to == root ? hosts_.local_rank_of(plan.root) : 0;
  intra_node(call, plan, by_parts(owner, plan.to, pass.local_bounds, local_root), pass.own,
             plan.out);
}

// Allgather and reduce-scatter: the ranks with the same local rank on all hosts are a team, and
// their parts are packed side by side. One pass serves as many teams as the smallest host has
// ranks, from `first_local_rank` on. A host that lacks a team's local rank lends it another rank.
//
// This is the team that a rank of this host joins. One that is left over gets a team with no parts.
int Hierarchy::team_of(const Pass& pass, int local_rank) const {
  const int ahead =
      (local_rank + local_size() - pass.first_local_rank % local_size()) % local_size();
  return ahead < hosts_.min_local_size() ? pass.first_local_rank + ahead : hosts_.max_local_size();
}

Range Hierarchy::part_at(const Pass& pass, int host, int local_rank) const {
  return local_rank < std::ssize(hosts_[host]) ? pass.plan.part(hosts_[host][local_rank]) : Range{};
}

// Calls `visit(part, where it is packed)` for the parts of all teams of the pass, and sets its
// local bounds.
template <class Visit>
void Hierarchy::for_each_part(Pass& pass, Visit visit) const {
  size_t packed = 0;
  for (int local_rank = 0; local_rank < local_size(); ++local_rank) {
    for (int host = 0; host < hosts_.count(); ++host) {
      const Range part = part_at(pass, host, team_of(pass, local_rank));
      if (part.size > 0) visit(part, std::exchange(packed, packed + part.size));
    }
    pass.local_bounds[local_rank + 1] = packed;
  }
}

void Hierarchy::begin_parts(const Call& call, Pass& pass) {
  const Plan& plan = pass.plan;
  for_each_part(pass, [](Range, size_t) {});
  const int team = team_of(pass, local_rank_);
  for (int host = 0; host < hosts_.count(); ++host) {
    pass.team[host] = hosts_[host][team % hosts_[host].size()];
    pass.host_bounds[host + 1] = pass.host_bounds[host] + part_at(pass, host, team).size;
  }
  pass.packed = stages_.scratch(pass.local_bounds.back(), pass.slot);
  pass.own = pass.packed + pass.local_bounds[local_rank_];

  if (!plan.reduces())
    return inter_node(call, pass, by_parts(owner, all, pass.host_bounds), plan.in, pass.own);
  for_each_part(pass, [&](Range part, size_t at) {
    stages_.copy(pass.packed + at, plan.in + part.begin, part.size);
  });
  intra_node(call, plan, by_parts(all, owner, pass.local_bounds), pass.packed, pass.own);
  inter_node(call, pass, by_parts(all, owner, pass.host_bounds), pass.own, plan.out);
}

void Hierarchy::finish_parts(const Call& call, Pass& pass) {
  if (pass.plan.reduces()) return;
  intra_node(call, pass.plan, by_parts(owner, all, pass.local_bounds), pass.own, pass.packed);
  for_each_part(pass, [&](Range part, size_t at) {
    stages_.copy(pass.plan.out + part.begin, pass.packed + at, part.size);
  });
}

}  // namespace tutti
