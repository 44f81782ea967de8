#include "transport/net_config.h"

#include <algorithm>

#include "core/error.h"
#include "core/thresholds.h"
#include "transport/sockets/interfaces.h"

namespace tutti {

bool wants_ucx(const Settings& settings, bool all_have_rdma) {
  return settings.transport == TransportKind::ucx ||
         (all_have_rdma && !settings.keeps_ranks_apart() && !settings.tls);
}

namespace {

// One core cannot fill a fast link, and nor can one connection.
int count_stripes(std::span<const Equipment> ranks, int busy_cores) {
  int stripes = kMostCards;
  for (const Equipment& one : ranks) {
    const int threads = tuning.stripes > 0 ? tuning.stripes : std::min(one.cores - busy_cores, 4);
    stripes = std::clamp(std::max(one.cards, threads), 1, stripes);
  }
  return stripes;
}

}  // namespace

Fabric choose_fabric(const Settings& settings, std::span<const Equipment> ranks) {
  std::vector<int> without_rdma;
  std::string obstacle;
  int blocked = 0;
  for (int rank = 0; const Equipment& one : ranks) {
    if (!one.has_rdma) without_rdma.push_back(rank);
    if (obstacle.empty() && !one.ucx_obstacle.empty()) {
      obstacle = fmt::format("rank {}: {}", rank, one.ucx_obstacle);
      blocked = rank;
    }
    ++rank;
  }
  if (wants_ucx(settings, without_rdma.empty()) && obstacle.empty()) return {true};
  if (settings.transport == TransportKind::ucx)
    throw Error(ErrorCode::unsupported, obstacle, {blocked});

  Fabric tcp;
  if (!settings.make_transport) tcp = {false, count_stripes(ranks, 0), count_stripes(ranks, 1)};
  if (without_rdma.size() == ranks.size() || settings.keeps_ranks_apart()) return tcp;
  tcp.warning = "the RDMA cards go unused, and TCP carries host buffers: " +
                (settings.tls       ? "TUTTI_TLS is set"
                 : obstacle.empty() ? "there is none at " + describe_ranks(without_rdma)
                                    : obstacle);
  return tcp;
}

}  // namespace tutti
