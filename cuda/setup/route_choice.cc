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
bool all(std::span<const Site> ranks, Holds holds) {
  return std::all_of(ranks.begin(), ranks.end(), holds);
}

// Why `route` cannot work at all, or nothing.
std::string obstacle(RouteKind route, std::span<const Site> ranks) {
  if (route == RouteKind::nccl && !all(ranks, [](const Site& site) { return site.has_nccl; }))
    return "NCCL (libnccl.so.2) cannot be loaded on every rank, or libtutti-nccl stands in for it";
  if (route != RouteKind::peer && route != RouteKind::shared_gpu) return {};
  if (!all(ranks, [&](const Site& site) { return site.host == ranks[0].host; }))
    return "the ranks are on several hosts";
  if (std::ssize(ranks) > kMostLocalRanks)
    return fmt::format("the kernels take at most {} ranks", kMostLocalRanks);
  if (route == RouteKind::shared_gpu && most_on_one_gpu(ranks) < std::ssize(ranks))
    return "the ranks are on several GPUs";
  for (const Site& site : ranks) {
    if (std::count_if(ranks.begin(), ranks.end(),
                      [&](const Site& other) { return are_siblings(site, other); }) == 1)
      continue;
    if (route == RouteKind::shared_gpu) return "some ranks are threads of one process";
    if (site.launches_block)
      return "with CUDA_LAUNCH_BLOCKING, the kernels of threads on one GPU cannot run at the same "
             "time";
  }
  if (!all(ranks, [](const Site& site) { return site.reaches_all; }))
    return "some of the GPUs have no peer access to each other";
  return {};
}

// Why the GPUs of each host cannot combine their data before it leaves, or nothing.
std::string obstacle_to_tiers(std::span<const Site> ranks, const Settings& settings) {
  if (Budget(settings.max_scratch_bytes).route < 2 * Budget::kPage)
    return "the limit on device memory is too low";
  if (!all(ranks, [](const Site& site) { return !site.several_exits; }))
    return "a rank reaches its network cards from several GPUs";
  std::set<std::pair<uint64_t, std::array<char, 16>>> users;
  if (!all(ranks, [&](const Site& site) { return users.emplace(site.process, site.gpu).second; }))
    return "some ranks are threads on one GPU";
  return {};
}

Choice choose_tiers(std::span<const Site> ranks, const Hosts& hosts, const Settings& settings) {
  Choice choice{RouteKind::staged, "the ranks are on several hosts"};
  std::string why_not = obstacle_to_tiers(ranks, settings);
  for (int host = 0; host < hosts.count() && why_not.empty(); ++host) {
    std::vector<Site> here;
    for (const int rank : hosts[host]) here.push_back(ranks[rank]);
    const Choice local =
        here.size() > 1 ? choose_route(here, settings) : Choice{RouteKind::automatic, {}};
    if (local.route == RouteKind::staged) why_not = local.reason;
    choice.within.push_back(local.route);
  }
  if (why_not.empty()) return choice;
  if (settings.route >= RouteKind::peer)
    refuse("the route within hosts is {}, but {}", name(settings.route), why_not);
  return {RouteKind::staged, fmt::format("{}, and {}", choice.reason, why_not)};
}

}  // namespace

bool processes_share_a_gpu(std::span<const Site> ranks) {
  std::map<std::array<char, 16>, uint64_t> users;
  return !all(ranks, [&](const Site& site) {
    return users.try_emplace(site.gpu, site.process).first->second == site.process;
  });
}

int most_on_one_gpu(std::span<const Site> ranks) {
  std::map<std::array<char, 16>, int> users;
  int most = 0;
  for (const Site& site : ranks) most = std::max(most, ++users[site.gpu]);
  return most;
}

bool sends_by_kernel(const Site& a, const Site& b, size_t ranks_on_host, const Settings& settings) {
  using enum RouteKind;
  const std::array pair{a, b};
  if (ranks_on_host > kMostLocalRanks || !obstacle(peer, pair).empty()) return false;
  return settings.route == peer ||
         ((settings.route == automatic || settings.route == nccl) && !processes_share_a_gpu(pair));
}

bool folds_on_gpu(const Plan& plan, int hosts, bool takes_turns, const Settings& settings) {
  // In any other reduction the inputs are more bytes than the sums, or cross PCIe twice.
  if (!plan.reduces() || !plan.has_parts() || plan.bounds != nullptr) return false;
  if (!plan.team.ranks.empty() || plan.ranks != hosts || hosts > kMostLocalRanks) return false;
  const Algorithm forced = plan.algorithm_or(settings.algorithm);
  if (forced == Algorithm::direct || forced == Algorithm::ring) return forced == Algorithm::direct;
  return plan.ranks > 2 && !takes_turns && plan.whole_bytes() >= tuning.gpu_fold_bytes;
}

std::string route_of(const Choice& choice) {
  std::string text;
  for (const RouteKind within : {RouteKind::peer, RouteKind::shared_gpu}) {
    if (std::count(choice.within.begin(), choice.within.end(), within) > 0)
      text += fmt::format("{} and ", name(within));
  }
  return text + name(choice.route);
}

Choice choose_route(std::span<const Site> ranks, const Settings& settings, bool whole_job) {
  using enum RouteKind;
  std::vector<int> labels;
  for (const Site& site : ranks) labels.push_back(site.host);
  const Hosts hosts(labels);
  if (hosts.count() > 1 && (settings.route == peer || settings.route == shared_gpu)) {
    if (hosts.are_tiered()) return choose_tiers(ranks, hosts, settings);
    if (!whole_job) return {staged, "each rank is on a host of its own"};
  }
  if (settings.route >= peer) {
    const std::string why_not = obstacle(settings.route, ranks);
    if (!why_not.empty()) refuse("the route is {}, but {}", name(settings.route), why_not);
    return {settings.route, "it is forced"};
  }
  if (settings.route == network) return {staged, "the route is forced to the network"};

  if (hosts.count() > 1 && most_on_one_gpu(ranks) == 1 && !settings.reproducible && !settings.tls &&
      settings.transport == TransportKind::automatic && !settings.make_transport &&
      all(ranks, [](const Site& site) { return site.has_rdma && site.has_nccl; })) {
    return {nccl, "each rank has its own GPU and an RDMA card"};
  }
  if (hosts.are_tiered()) return choose_tiers(ranks, hosts, settings);
  if (std::string why_not = obstacle(peer, ranks); !why_not.empty())
    return {staged, std::move(why_not)};
  if (!processes_share_a_gpu(ranks))
    return {peer, "the ranks' kernels run at the same time and reach each other's memory"};
  if (obstacle(shared_gpu, ranks).empty())
    return {shared_gpu, "several processes take turns on one GPU"};
  return {staged, "processes take turns on a GPU, and " + obstacle(shared_gpu, ranks)};
}

}  // namespace tutti::cuda
