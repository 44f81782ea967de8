#include "transport/ucx/rails.h"

#include <algorithm>
#include <thread>

#include "core/error.h"
#include "transport/topology/topology.h"
#include "transport/ucx/rdma_nics.h"

namespace tutti {
namespace {

// UCX locks some tens of MiB for each worker's queues, and a communicator has several workers.
constexpr size_t kMinLockableBytes = 256 * kMiB;

std::vector<RdmaNic> choose_offered_nics(const Settings& settings) {
  std::vector<RdmaNic> nics = list_rdma_nics();
  choose_rdma_nics(nics, settings.interfaces);  // Throws before UCX is loaded in vain.
  const std::vector<std::string> offered = list_ucx_devices(!settings.interfaces.empty());
  for (RdmaNic& nic : nics) {
    if (nic.problem.empty() && std::count(offered.begin(), offered.end(), nic.name) == 0)
      nic.problem = "UCX offers no transport on it: see `ucx_info -d`, UCX_TLS and UCX_NET_DEVICES";
  }
  return choose_rdma_nics(nics, settings.interfaces);
}

std::vector<Rail> rails_on(const std::vector<std::string>& tcp_nics) {
  std::vector<Rail> rails(tcp_nics.size());
  std::transform(tcp_nics.begin(), tcp_nics.end(), rails.begin(), [](const std::string& name) {
    return Rail{name, Topology::of_this_host().bus_id_of(name)};
  });
  return rails;
}

}  // namespace

UcxConfig open_rails(const Settings& settings, const std::vector<std::string>& tcp_nics,
                     int ranks) {
  UcxConfig config{.ports = settings.ports, .ranks = ranks};
  try {
    for (const RdmaNic& nic : choose_offered_nics(settings))
      config.rails.push_back({nic.name, nic.bus_id, nic.has_events});
    config.is_rdma = true;
  } catch (const Error&) {
    if (settings.transport != TransportKind::ucx) throw;
    config.shares_tcp_nics = !settings.interfaces.empty() || !variable("UCX_NET_DEVICES");
    config.rails = config.shares_tcp_nics ? rails_on(tcp_nics) : std::vector<Rail>(1);
  }
  if (const size_t lockable = config.is_rdma ? lockable_bytes() : SIZE_MAX; lockable != SIZE_MAX) {
    if (lockable < kMinLockableBytes) {
      fail(ErrorCode::unsupported,
           "ulimit -l is {} KiB, too little locked memory for RDMA: make it unlimited",
           lockable / kKiB);
    }
    // UCX keeps what it has registered, so the program's buffers would use up any limit.
    config.copies = true;
  }
  start_ucx(config);
  return config;
}

std::string RailTrial::run(int rails, milliseconds time) {
  const int rank = scope_.connection_manager->rank();
  const int ranks = static_cast<int>(scope_.job_ranks.size());
  const int next = (rank + 1) % ranks;
  const int previous = (rank + ranks - 1) % ranks;
  // Exchange 2r is the send on rail r, and 2r + 1 the receive.
  std::vector<bool> is_done(2UL * rails);
  const auto failure = [&](size_t exchange, const std::string& reason) {
    return fmt::format("a trial message {} rank {} on {} failed: {}",
                       exchange % 2 == 0 ? "to" : "from", exchange % 2 == 0 ? next : previous,
                       config_.rails[exchange / 2 % config_.rails.size()].device, reason);
  };
  for (int rail = 0; rail < rails; ++rail) {
    ConnectionScope scope = scope_;
    scope.connection_id = scope.connection_id.with(rail);
    transports_.push_back(make_ucx_transport(scope, config_, rail));
  }
  for (const Countdown countdown(time);; std::this_thread::sleep_for(1ms)) {
    for (size_t exchange = 0; exchange < is_done.size(); ++exchange) {
      if (is_done[exchange]) continue;
      try {
        Transport& transport = *transports_[exchange / 2];
        const bool sends = exchange % 2 == 0;
        char byte = 0;
        transport.arm(sends ? next : previous, sends);  // Which notices a peer's end.
        is_done[exchange] = (sends ? transport.send(next, {}, {&byte, 1})
                                   : transport.receive(previous, &byte, 1)) == 1;
      } catch (const Error& error) {
        transports_.clear();  // So that the neighbours do not wait for this rank.
        return failure(exchange, message_of(error));
      }
    }
    const size_t open = std::find(is_done.begin(), is_done.end(), false) - is_done.begin();
    if (open == is_done.size()) return {};
    if (countdown.is_over()) return failure(open, "it took more than " + describe(time));
  }
}

}  // namespace tutti
