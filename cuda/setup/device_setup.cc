#include "cuda/setup/device_setup.h"

#include <algorithm>
#include <bit>

#include "cuda/nccl/local_nccl.h"
#include "transport/topology/topology.h"

namespace tutti::cuda {
namespace {

using Uuid = decltype(Site::gpu);

// A GPU that this process cannot see may yet be reachable. Setting up the route will tell.
bool may_reach(int device, const Uuid& gpu) {
  for (int other = 0; other < device_count(); ++other) {
    int possible = 1;
    if (other != device && std::bit_cast<Uuid>(uuid_bytes(other)) == gpu)
      TUTTI_CHECK(cudaDeviceCanAccessPeer(&possible, device, other));
    if (possible == 0) return false;
  }
  return true;
}

std::vector<Site> survey(Group& group, const Call& call, const std::vector<int>& exits) {
  const int device = exits[0];
  Site own = site_of(group, device);
  for (const Site& site : group.gather_all(call, own))
    own.reaches_all &= site.host != own.host || may_reach(device, site.gpu);
  own.has_rdma = !group.on_one_host() && has_rdma_card();
  own.several_exits = std::count(exits.begin(), exits.end(), device) < std::ssize(exits);
  own.has_nccl = (own.has_rdma || group.settings().route == RouteKind::nccl ||
                  group.choices().names(RouteKind::nccl)) &&
                 can_load_nccl();
  return group.gather_all(call, own);
}

std::unique_ptr<DeviceRoute> make_route(const Choice& choice, const Setup& setup) {
  if (!choice.within.empty())
    return make_tiered_route(setup, choice.within[setup.group.hosts().host_of(setup.group.rank())]);
  switch (choice.route) {
    case RouteKind::peer:
      return make_peer_route(setup);
    case RouteKind::shared_gpu:
      return make_shared_gpu_route(setup);
    case RouteKind::nccl:
      return make_nccl_route(setup);
    default:
      return make_staged_route(setup);
  }
}

std::unique_ptr<DeviceRoute> make_tuned_route(RouteKind kind, const Setup& setup) try {
  Settings settings = setup.group.settings();
  settings.route = kind;
  return make_route(choose_route(setup.sites, settings), setup);
} catch (const Error& error) {
  if (setup.group.health()->failed()) throw;
  throw Error(
      ErrorCode::cuda,
      fmt::format("the tuning table names a route that cannot be used: {}", message_of(error)),
      error.ranks());
}

}  // namespace

Site site_of(const Group& group, int device) {
  const Member& member = group.member(group.rank());
  Site site{member.host, member.process, std::bit_cast<Uuid>(uuid_bytes(device))};
  site.launches_block = variable("CUDA_LAUNCH_BLOCKING").value_or("0") != "0";
  return site;
}

std::vector<int> find_exits(const Group& group, std::vector<int> devices) {
  std::sort(devices.begin(), devices.end());
  devices.erase(std::unique(devices.begin(), devices.end()), devices.end());
  if (devices.size() == 1 || group.size() == 1) return {devices[0]};

  std::vector<std::string> gpus(devices.size());
  std::transform(devices.begin(), devices.end(), gpus.begin(), pci_bus_id);
  std::vector<int> exits = choose_exits(Topology::of_this_host(), group.card_bus_ids(), gpus,
                                        group.hosts().seat_of(group.rank()));
  for (int& exit : exits) exit = devices[exit];
  return exits;
}

Setup Agreement::setup(Group& group, const Call& call, Lane& lane) const {
  return {group, call, lane, home(), sites, Budget(group.settings().max_scratch_bytes).route};
}

Agreement::Agreement(Group& group, const Call& call, Lane& lane, std::vector<int> exits)
    : exits(std::move(exits)) {
  const DeviceScope scope(home());
  if (group.size() == 1) {
    load_local_kernels();
    return;
  }
  sites = survey(group, call, this->exits);
  Choice choice =
      choose_route(sites, group.settings(), group.size() == std::ssize(group.job()->members()));
  const Setup common = setup(group, call, lane);
  common.together([&] {
    load_local_kernels();
    if (const size_t bytes = Budget(group.settings().max_scratch_bytes).spare)
      spare.emplace(home(), bytes);
  });
  try {
    route = make_route(choice, common);
  } catch (const Unusable& cause) {
    const RouteKind forced = group.settings().route;
    const std::string reason =
        fmt::format("the {} route cannot be used: {}", route_of(choice), message_of(cause));
    if (forced >= RouteKind::peer || (choice.route == RouteKind::staged && choice.within.empty()))
      throw Error(ErrorCode::cuda, reason, cause.ranks());
    group.log()(LogLevel::warn, "falling back to the staged route; {}", reason);
    choice = {RouteKind::staged, reason};
    route = make_staged_route(common);
  }
  kind = choice.route;
  leaves_from_anywhere =
      kind == RouteKind::staged && choice.within.empty() && !group.choices().names(RouteKind::nccl);
  if (group.rank() == 0)
    group.log()(LogLevel::info, "device buffers take the {} route: {}", route_of(choice),
                choice.reason);
  for (const RouteKind other : {RouteKind::staged, RouteKind::nccl}) {
    if (group.choices().names(other)) tuned[other] = make_tuned_route(other, common);
  }
  // Setting up can wait for the GPU, so no rank may start a kernel that waits for one still at it.
  group.barrier(call);
}

}  // namespace tutti::cuda
