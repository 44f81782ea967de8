#include "collective/routes/hierarchy.h"

#include "core/thresholds.h"

namespace tutti {
namespace {

using enum Party;

// The seat that carries a share. Where a host has more ranks than there are shares, they take
// turns. Later shares go to later seats, as the parts of a collective must.
int carrier(size_t seats, int turn, int shares, int share) {
  const auto first = static_cast<int>(static_cast<size_t>(turn) * shares % seats);
  const int wrapped = std::max(0, first + shares - static_cast<int>(seats));
  return share < wrapped ? share : first + share - wrapped;
}

Geometry by_parts(Party from, Party to, const std::vector<size_t>& bounds, int root = 0) {
  Geometry geometry{.from = from, .to = to, .root = root, .bounds = bounds.data()};
  for (size_t part = 1; part < bounds.size(); ++part)
    geometry.bytes = std::max(geometry.bytes, bounds[part] - bounds[part - 1]);
  return geometry;
}

}  // namespace

Hierarchy::Hierarchy(const Hosts& hosts, int rank, Stages& stages, Limits limits)
    : hosts_(hosts),
      host_(hosts.host_of(rank)),
      seat_(hosts.seat_of(rank)),
      stages_(stages),
      limits_(limits),
      team_(hosts.count()),
      seat_bounds_(neighbours() + 1),
      host_bounds_(hosts.count() + 1) {}

// A rank's factor applies within its host, and an average is completed between hosts.
void Hierarchy::within(const Call& call, const Plan& plan, Geometry geometry, const std::byte* in,
                       std::byte* out) {
  geometry.unit = plan.unit;
  geometry.ranks = neighbours();
  Plan stage{geometry, in, out};
  if (geometry.reduces()) {
    stage.reduction = plan.reduction.partial(hosts_.most());
    stage.factor = plan.factor;
  }
  if (stage.bytes > 0) stages_.within(call, stage);
}

void Hierarchy::between(const Call& call, const Plan& plan, Geometry geometry, const std::byte* in,
                        std::byte* out) {
  geometry.unit = plan.unit;
  geometry.ranks = hosts_.count();
  Plan stage = plan.through(geometry, in, out);
  stage.factor = 1;
  stage.reduction = plan.reduction.after(plan.reduction.partial(hosts_.most()));
  stage.team = {team_, host_};
  if (stage.bytes > 0) stages_.between(call, stage);
}

void Hierarchy::run(const Call& call, const Plan& plan) {
  const size_t fewest = hosts_.fewest();
  if (plan.has_parts()) {
    const size_t piece = Geometry::piece_for(limits_.scratch, fewest * hosts_.count());
    for (size_t at = 0; at < plan.bytes; at += piece) {
      for (int seat = 0; seat < hosts_.most(); seat += hosts_.fewest())
        run_parts(call, plan.slice({at, Range::clip(plan.bytes, at, piece)}), seat);
    }
    return;
  }
  const size_t shares = std::clamp<size_t>(plan.bytes / tuning.least_share_bytes, 1, fewest);
  const size_t share = plan.to == root ? std::min(limits_.share, limits_.scratch) : limits_.share;
  for (size_t at = 0, turn = 0; at < plan.bytes; at += shares * share) {
    run_shares(call, plan.slice({at, Range::clip(plan.bytes, at, shares * share)}),
               static_cast<int>(turn++), static_cast<int>(shares));
  }
}

// Allreduce, reduce and broadcast: the vector is cut into shares, each with a team of its own.
void Hierarchy::run_shares(const Call& call, const Plan& plan, int turn, int shares) {
  int next = 0;
  for (int seat = 0; seat < neighbours(); ++seat) {
    seat_bounds_[seat + 1] = seat_bounds_[seat];
    if (next == shares || carrier(neighbours(), turn, shares, next) != seat) continue;
    for (int host = 0; seat == seat_ && host < hosts_.count(); ++host)
      team_[host] = hosts_[host][carrier(hosts_[host].size(), turn, shares, next)];
    seat_bounds_[seat + 1] += Range{0, plan.bytes}.share(next++, shares, kCacheLine).size;
  }
  const size_t size = seat_bounds_[seat_ + 1] - seat_bounds_[seat_];
  std::byte* own =
      plan.to == root ? stages_.scratch(std::max<size_t>(size, 1)) : plan.out + seat_bounds_[seat_];
  const int root_host = hosts_.host_of(plan.root);
  const int root_seat = hosts_.seat_of(plan.root);
  const bool has_all = !plan.reduces() && host_ == root_host;

  if (plan.reduces()) within(call, plan, by_parts(all, owner, seat_bounds_), plan.in, own);
  if (has_all)
    within(call, plan, {.from = root, .root = root_seat, .bytes = plan.bytes}, plan.in, plan.out);
  between(call, plan, {.from = plan.from, .to = plan.to, .root = root_host, .bytes = size}, own,
          own);
  if (plan.to == all ? !has_all : host_ == root_host) {
    within(call, plan, by_parts(owner, plan.to, seat_bounds_, plan.to == root ? root_seat : 0), own,
           plan.out);
  }
}

// Allgather and reduce-scatter: the ranks in one seat of every host are a team, and their parts are
// packed side by side. A host with no rank in that seat sends another in its place.
void Hierarchy::run_parts(const Call& call, const Plan& plan, int first_seat) {
  const auto carried_by = [&](int seat) {
    const int ahead = (seat + neighbours() - first_seat % neighbours()) % neighbours();
    return ahead < hosts_.fewest() ? first_seat + ahead : hosts_.most();
  };
  const auto part_at = [&](int host, int seat) {
    return seat < std::ssize(hosts_[host]) ? plan.part(hosts_[host][seat]) : Range{};
  };
  // Calls `visit(part, where it is packed)` for all that this host's ranks carry.
  const auto for_each_part = [&](auto visit) {
    size_t packed = 0;
    for (int seat = 0; seat < neighbours(); ++seat) {
      for (int host = 0; host < hosts_.count(); ++host) {
        const Range part = part_at(host, carried_by(seat));
        if (part.size > 0) visit(part, std::exchange(packed, packed + part.size));
      }
      seat_bounds_[seat + 1] = packed;
    }
  };
  for_each_part([](Range, size_t) {});
  for (int host = 0; host < hosts_.count(); ++host) {
    team_[host] = hosts_[host][carried_by(seat_) % hosts_[host].size()];
    host_bounds_[host + 1] = host_bounds_[host] + part_at(host, carried_by(seat_)).size;
  }
  std::byte* packed = stages_.scratch(seat_bounds_.back());
  std::byte* own = packed + seat_bounds_[seat_];

  if (plan.reduces()) {
    for_each_part(
        [&](Range part, size_t at) { stages_.copy(packed + at, plan.in + part.begin, part.size); });
    within(call, plan, by_parts(all, owner, seat_bounds_), packed, own);
    between(call, plan, by_parts(all, owner, host_bounds_), own, plan.out);
  } else {
    between(call, plan, by_parts(owner, all, host_bounds_), plan.in, own);
    within(call, plan, by_parts(owner, all, seat_bounds_), own, packed);
    for_each_part([&](Range part, size_t at) {
      stages_.copy(plan.out + part.begin, packed + at, part.size);
    });
  }
}

}  // namespace tutti
