#pragma once

#include "cuda/routes/route.h"

namespace tutti::cuda {

// What the ranks settle at `prepare`, or at their first device call.
struct Agreement {
  // Collective. Picks the route and sets it up; if it proves unusable, `staged` takes its place.
  Agreement(Group& group, const Call& call, Lane& lane, std::vector<int> exits);

  int home() const { return exits[0]; }
  Setup setup(Group& group, const Call& call, Lane& lane) const;
  bool reaches_peers() const { return kind == RouteKind::peer || kind == RouteKind::shared_gpu; }

  std::vector<int> exits;  // For each network card, this rank's nearest GPU.
  std::vector<Site> sites;
  RouteKind kind = RouteKind::automatic;  // Stays so for a lone rank, which needs no route.
  bool leaves_from_anywhere = false;      // Else buffers must be on the home GPU.
  std::unique_ptr<DeviceRoute> route;
  std::map<RouteKind, std::unique_ptr<DeviceRoute>> tuned;  // Those that a tuning table names.
  std::optional<DeviceMemory> spare;  // For batches and barriers, if the budget has room.
};

// What this rank can say without asking the others.
Site site_of(const Group& group, int device);

// For each of the group's cards, the one of `devices` that traffic should leave from.
std::vector<int> find_exits(const Group& group, std::vector<int> devices);

}  // namespace tutti::cuda
