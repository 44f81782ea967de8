#include "cuda/setup/route_choice.h"

#include <algorithm>
#include <map>
#include <set>

#include "collective/hosts.h"
#include "core/error.h"
#include "core/thresholds.h"

namespace tutti::cuda {
namespace {

template <class Holds>
bool all(std::span<const GpuPeerInfo> ranks, Holds holds) {
  return std::all_of(ranks.begin(), ranks.end(), holds);
}

bool is_intra_node(RouteKind route) {
  return route == RouteKind::peer || route == RouteKind::shared_gpu || route == RouteKind::pinned;
}

// Why `route` cannot work at all, or nothing.
std::string why_unavailable(RouteKind route, std::span<const GpuPeerInfo> ranks) {
  if (route == RouteKind::nccl &&
      !all(ranks, [](const GpuPeerInfo& info) { return info.has_nccl; }))
    return "NCCL (libnccl.so.2) cannot be loaded on every rank, or libtutti-nccl stands in for it";
  if (!is_intra_node(route)) return {};
  if (route == RouteKind::pinned && !ranks[0].has_pinned) return "the pinned route has failed";
  if (!all(ranks, [&](const GpuPeerInfo& info) { return info.host == ranks[0].host; }))
    return "the ranks are on several hosts";
  if (std::ssize(ranks) > kMaxLocalRanks)
    return fmt::format("the kernels take at most {} ranks", kMaxLocalRanks);
  if (max_ranks_per_gpu(ranks) > kMaxRanksPerGpu)
    return fmt::format("the kernels take at most {} ranks on one GPU", kMaxRanksPerGpu);
  if (route == RouteKind::shared_gpu && max_ranks_per_gpu(ranks) < std::ssize(ranks))
    return "the ranks are on several GPUs";
  for (const GpuPeerInfo& info : ranks) {
    if (count_same_gpu_threads(ranks, info) == 1) continue;
    if (route == RouteKind::shared_gpu) return "some ranks are threads of one process";
    if (info.launches_block)
      return "with CUDA_LAUNCH_BLOCKING, the kernels of threads on one GPU cannot run at the same "
             "time";
  }
  if (route != RouteKind::pinned && slowest_link(ranks) == GpuLink::none)
    return "some of the GPUs have no peer access to each other";
  return {};
}

// Why the GPUs of each host cannot combine their data before it leaves, or nothing.
std::string why_no_hierarchy(std::span<const GpuPeerInfo> ranks, const Settings& settings) {
  if (Budget(settings.max_scratch_bytes).route < 2 * Budget::kPage)
    return "the limit on device memory is too low";
  if (!all(ranks, [](const GpuPeerInfo& info) { return !info.several_nic_gpus; }))
    return "a rank reaches its NICs from several GPUs";
  std::set<std::pair<uint64_t, std::array<char, 16>>> users;
  if (!all(ranks,
           [&](const GpuPeerInfo& info) { return users.emplace(info.process, info.gpu).second; }))
    return "some ranks are threads on one GPU";
  return {};
}

RouteChoice choose_hierarchical(std::span<const GpuPeerInfo> ranks, const Hosts& hosts,
                                const Settings& settings) {
  RouteChoice choice{RouteKind::staged, "the ranks are on several hosts"};
  std::string why_not = why_no_hierarchy(ranks, settings);
  for (int host = 0; host < hosts.count() && why_not.empty(); ++host) {
    std::vector<GpuPeerInfo> here;
    for (const int rank : hosts[host]) here.push_back(ranks[rank]);
    for (GpuPeerInfo& info : here) info.has_nccl = false;
    RouteChoice local =
        here.size() > 1 ? choose_route(here, settings) : RouteChoice{RouteKind::automatic, {}};
    if (local.route == RouteKind::staged) why_not = local.reason;
    // No trial times peer access here. Through a CPU it can be many times slower than host memory,
    // and is seldom much faster.
    if (local.route == RouteKind::peer && slowest_link(here) == GpuLink::through_cpu &&
        settings.route != RouteKind::peer && why_unavailable(RouteKind::pinned, here).empty())
      local.route = RouteKind::pinned;
    choice.intra_node.push_back(local.route);
  }
  if (why_not.empty()) return choice;
  if (is_device_route(settings.route))
    throw_invalid("the route within hosts is {}, but {}", name(settings.route), why_not);
  return {RouteKind::staged, fmt::format("{}, and {}", choice.reason, why_not)};
}

// Whether nothing but the library itself could keep the ranks from NCCL.
bool suits_nccl(std::span<const GpuPeerInfo> ranks, const Settings& settings) {
  return max_ranks_per_gpu(ranks) == 1 && allows_nccl(settings);
}

RouteChoice choose_peer(std::span<const GpuPeerInfo> ranks) {
  switch (slowest_link(ranks)) {
    case GpuLink::same_gpu:
      return {RouteKind::peer, "the ranks' kernels run at the same time on one GPU"};
    case GpuLink::nvlink:
      return {RouteKind::peer, "NVLink joins the GPUs"};
    case GpuLink::pcie_switch:
      return {RouteKind::peer, "the GPUs are under one PCIe switch"};
    default:
      return {RouteKind::peer, "the GPUs reach each other through a CPU"};
  }
}

// With no regard to NCCL or to a forced route.
RouteChoice choose_own_route(std::span<const GpuPeerInfo> ranks, const Hosts& hosts,
                             const Settings& settings) {
  using enum RouteKind;
  if (hosts.is_hierarchical()) return choose_hierarchical(ranks, hosts, settings);
  if (std::string why_not = why_unavailable(peer, ranks); !why_not.empty()) {
    const bool takes_pinned =
        !processes_share_a_gpu(ranks) && why_unavailable(pinned, ranks).empty();
    return {takes_pinned ? pinned : staged, std::move(why_not)};
  }
  if (!processes_share_a_gpu(ranks)) return choose_peer(ranks);
  if (why_unavailable(shared_gpu, ranks).empty())
    return {shared_gpu, "several processes take turns on one GPU"};
  return {staged, "processes take turns on a GPU, and " + why_unavailable(shared_gpu, ranks)};
}

// A fast link that NCCL may be able to use and tutti cannot, or nothing.
std::string advise_on_links(std::span<const GpuPeerInfo> ranks, const Hosts& hosts) {
  if (hosts.count() > 1 && all(ranks, [](const GpuPeerInfo& info) { return info.has_nccl_plugin; }))
    return "NCCL has a plug-in for this network, so TUTTI_ROUTE=nccl may be faster";
  if (hosts.count() == 1 && slowest_link(ranks) > GpuLink::nvlink &&
      all(ranks, [](const GpuPeerInfo& info) { return info.has_nvlink; }))
    return "NVLink joins only some pairs of the GPUs, so TUTTI_ROUTE=nccl may be faster";
  return {};
}

}  // namespace

bool allows_nccl(const Settings& settings) {
  return !settings.reproducible && !settings.tls &&
         settings.transport == TransportKind::automatic && !settings.make_transport;
}

GpuLink slowest_link(std::span<const GpuPeerInfo> ranks) {
  GpuLink slowest = GpuLink::same_gpu;
  for (const GpuPeerInfo& info : ranks) slowest = std::max(slowest, info.link);
  return slowest;
}

bool processes_share_a_gpu(std::span<const GpuPeerInfo> ranks) {
  std::map<std::array<char, 16>, uint64_t> users;
  return !all(ranks, [&](const GpuPeerInfo& info) {
    return users.try_emplace(info.gpu, info.process).first->second == info.process;
  });
}

int count_same_gpu_threads(std::span<const GpuPeerInfo> ranks, const GpuPeerInfo& own) {
  const auto shares = [&](const GpuPeerInfo& info) { return are_same_gpu_threads(info, own); };
  return static_cast<int>(std::count_if(ranks.begin(), ranks.end(), shares));
}

int max_ranks_per_gpu(std::span<const GpuPeerInfo> ranks) {
  std::map<std::array<char, 16>, int> users;
  int max_users = 0;
  for (const GpuPeerInfo& info : ranks) max_users = std::max(max_users, ++users[info.gpu]);
  return max_users;
}

bool sends_by_kernel(const GpuPeerInfo& a, const GpuPeerInfo& b, size_t ranks_on_host,
                     const Settings& settings) {
  using enum RouteKind;
  const std::array pair{a, b};
  if (ranks_on_host > kMaxLocalRanks || !why_unavailable(peer, pair).empty()) return false;
  return settings.route == peer || settings.route == pinned ||
         ((settings.route == automatic || settings.route == nccl) && !processes_share_a_gpu(pair));
}

bool reduces_on_gpu(const Plan& plan, int hosts, bool time_sliced, const Settings& settings) {
  // In any other reduction the inputs are more bytes than the sums, or cross PCIe twice.
  if (!plan.reduces() || !plan.has_parts() || plan.bounds != nullptr) return false;
  if (!plan.team.ranks.empty() || plan.ranks != hosts || hosts > thresholds.gpu_reduce_hosts)
    return false;
  const Algorithm forced = plan.algorithm_or(settings.algorithm);
  if (forced == Algorithm::direct || forced == Algorithm::ring) return forced == Algorithm::direct;
  return plan.ranks > 2 && !time_sliced && plan.whole_bytes() >= thresholds.gpu_reduce_bytes;
}

std::string route_of(const RouteChoice& choice) {
  std::string text;
  for (const RouteKind intra_node : {RouteKind::peer, RouteKind::pinned, RouteKind::shared_gpu}) {
    if (std::count(choice.intra_node.begin(), choice.intra_node.end(), intra_node) > 0)
      text += fmt::format("{} and ", name(intra_node));
  }
  return text + name(choice.route);
}

RouteChoice choose_route(std::span<const GpuPeerInfo> ranks, const Settings& settings,
                         bool whole_job) {
  using enum RouteKind;
  std::vector<int> labels;
  for (const GpuPeerInfo& info : ranks) labels.push_back(info.host);
  const Hosts hosts(labels);
  if (hosts.count() > 1 && is_intra_node(settings.route)) {
    if (hosts.is_hierarchical()) return choose_hierarchical(ranks, hosts, settings);
    if (!whole_job) return {staged, "each rank is on a host of its own"};
  }
  if (is_device_route(settings.route)) {
    const std::string why_not = why_unavailable(settings.route, ranks);
    if (!why_not.empty()) throw_invalid("the route is {}, but {}", name(settings.route), why_not);
    return {settings.route, "it is forced"};
  }
  if (settings.route == network) return {staged, "the route is forced to the network"};

  RouteChoice own = choose_own_route(ranks, hosts, settings);
  const bool has_rdma = all(ranks, [](const GpuPeerInfo& info) { return info.has_rdma; });
  if (!suits_nccl(ranks, settings)) return own;
  if (own.route != staged || (hosts.count() > 1 && !has_rdma)) {
    own.advice = advise_on_links(ranks, hosts);
    return own;
  }
  const std::string no_nccl = why_unavailable(nccl, ranks);
  if (no_nccl.empty())
    return {nccl, hosts.count() > 1 ? "each rank has its own GPU and an RDMA NIC" : own.reason};
  own.advice = "the nccl route would be faster, but " + no_nccl;
  return own;
}

}  // namespace tutti::cuda
