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

// Neither one core nor one connection can fill a fast link. A rank can use a stripe for each NIC,
// or for each free core up to a limit, whichever is more. The job takes the minimum over its ranks.
int count_stripes(std::span<const NetCapabilities> ranks, bool ucx, int busy_cores) {
  int stripes = kMaxNics;
  for (const NetCapabilities& one : ranks) {
    const int threads = thresholds.stripes > 0
                            ? thresholds.stripes
                            : std::min(one.cores - busy_cores, thresholds.max_stripe_threads);
    stripes = std::clamp(std::max(ucx ? one.rails : one.nics, threads), 1, stripes);
  }
  return stripes;
}

NetConfig ucx_net_config(std::span<const NetCapabilities> ranks) {
  NetConfig ucx{true, count_stripes(ranks, true, 0), count_stripes(ranks, true, 1)};
  std::vector<int> copying;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    if (ranks[rank].ucx_is_rdma) ucx.trial_rails = std::max(ucx.trial_rails, ranks[rank].rails);
    if (ranks[rank].ucx_copies) copying.push_back(rank);
  }
  if (!copying.empty()) {
    ucx.warning = "UCX copies every message, since locked memory is limited at " +
                  describe_ranks(copying) + ": make ulimit -l unlimited";
  }
  return ucx;
}

}  // namespace

NetConfig choose_net_config(const Settings& settings, std::span<const NetCapabilities> ranks) {
  std::vector<int> without_rdma;
  std::string why_unavailable;
  int rank_without_ucx = 0;
  for (int rank = 0; const NetCapabilities& one : ranks) {
    if (!one.has_rdma) without_rdma.push_back(rank);
    if (why_unavailable.empty() && !one.why_no_ucx.empty()) {
      why_unavailable = fmt::format("rank {}: {}", rank, one.why_no_ucx);
      rank_without_ucx = rank;
    }
    ++rank;
  }
  if (wants_ucx(settings, without_rdma.empty()) && why_unavailable.empty())
    return ucx_net_config(ranks);
  if (settings.transport == TransportKind::ucx)
    throw Error(ErrorCode::unsupported, why_unavailable, {rank_without_ucx});

  NetConfig tcp;
  if (!settings.make_transport)
    tcp = {false, count_stripes(ranks, false, 0), count_stripes(ranks, false, 1)};
  if (without_rdma.size() == ranks.size() || settings.keeps_ranks_apart()) return tcp;
  tcp.warning = "the RDMA NICs go unused, and TCP carries host buffers: " +
                (settings.tls              ? "TUTTI_TLS is set"
                 : why_unavailable.empty() ? "there is none at " + describe_ranks(without_rdma)
                                           : why_unavailable);
  return tcp;
}

}  // namespace tutti
