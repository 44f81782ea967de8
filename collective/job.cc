#include "collective/job.h"

#include <sys/utsname.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <numeric>

#include "collective/cores.h"
#include "core/test_hooks.h"
#include "core/wire.h"
#include "transport/ucx/rails.h"
#include "transport/ucx/rdma_nics.h"

namespace tutti {
namespace {

// The group of the connections of UCX's trial. Those of communicators are hashes.
constexpr uint64_t kTrialGroup = UINT64_MAX;

// A rank's first bootstrap record. `config_string` must stay first in every protocol version, so
// that any two versions can report their mismatch.
struct PeerInfo {
  std::string config_string;
  std::string label;
  uint64_t process = 0;
  Address local;
  Key seed;  // The job's key derives from the secret and rank 0's seed.
  bool has_rdma = false;
  CpuLimits cpu_limits;

  template <class Archive>
  void fields(Archive& archive) {
    archive(config_string, label, process, local, seed, has_rdma, cpu_limits);
  }
};

PeerInfo own_peer_info(const Settings& settings, uint32_t protocol, const Address& local) {
  // Process IDs repeat between containers, and a random number survives a fork.
  static const uint64_t process = random_word();
  utsname system{};
  uname(&system);
  return {fmt::format("protocol={} {}", protocol, settings.shared()),
          fmt::format("{}, pid {}", system.nodename, getpid()),
          mix(process, getpid()),
          local,
          Key::random(),
          has_rdma_device(),
          CpuLimits::of_this_thread()};
}

struct HostInfo {
  int host = 0;        // The lowest rank on this host.
  std::string secret;  // A fingerprint, never the secret itself.

  template <class Archive>
  void fields(Archive& archive) {
    archive(secret, host);
  }
};

struct NetInfo {
  Endpoint endpoint;
  NetCapabilities capabilities;

  template <class Archive>
  void fields(Archive& archive) {
    archive(endpoint, capabilities);
  }
};

// Throws `mismatch`, naming the minority, unless all payloads begin with the same string.
void require_same(const std::vector<std::string>& payloads, const char* what) {
  std::map<std::string, std::vector<int>> sides;
  for (int rank = 0; rank < std::ssize(payloads); ++rank)
    sides[decode<std::string>(payloads[rank])].push_back(rank);
  if (sides.size() == 1) return;

  const auto majority =
      std::max_element(sides.begin(), sides.end(), [](const auto& a, const auto& b) {
        return std::pair(a.second.size(), -a.second[0]) < std::pair(b.second.size(), -b.second[0]);
      });
  std::string message = fmt::format("ranks have different {}", what);
  std::vector<int> minority;
  for (const auto& [config_string, ranks] : sides) {
    message += fmt::format("\n  {}   {}", describe_ranks(ranks), config_string);
    if (config_string != majority->first)
      minority.insert(minority.end(), ranks.begin(), ranks.end());
  }
  std::sort(minority.begin(), minority.end());
  throw Error(ErrorCode::mismatch, message, minority);
}

}  // namespace

Job::Job(const BootstrapArgs& bootstrap, Rendezvous& rendezvous, Settings settings,
         uint32_t protocol)
    : settings_(std::move(settings)) {
  const auto payloads = rendezvous.exchange(
      encode(own_peer_info(settings_, protocol, connection_manager_.endpoint().local)));
  require_same(payloads, "versions or settings");
  const auto ranks = decode_each<PeerInfo>(payloads);
  const PeerInfo& own = ranks[bootstrap.rank];
  if (!settings_.trace.empty())
    trace_.emplace(settings_.trace, bootstrap.rank, own.label, Log{settings_.log, bootstrap.rank});
  const Key key = bootstrap.secret.derive(encode(ranks[0].seed));

  HostInfo here{0, settings_.secret.empty()
                       ? "none"
                       : fmt::format("one, with the fingerprint {:04x}",
                                     decode<uint16_t>(encode(key.derive("fingerprint"))))};
  while (here.host < bootstrap.rank && !is_on_this_host(ranks[here.host].local)) ++here.host;
  const auto answers = rendezvous.exchange(encode(here));
  require_same(answers, "secrets (TUTTI_SECRET)");
  const auto places = decode_each<HostInfo>(answers);

  std::vector<Endpoint> endpoints;
  std::vector<std::string> labels;
  std::vector<int> real_hosts;
  std::vector<CpuLimits> cpu_limits;
  bool all_have_rdma = true;
  for (int rank = 0; rank < bootstrap.size; ++rank) {
    int host = places[rank].host;
    if (test_hooks.host_of != nullptr) host = test_hooks.host_of(rank);
    members_.push_back({settings_.keeps_ranks_apart() ? rank : host, ranks[rank].process});
    local_rank_ += rank < bootstrap.rank && places[rank].host == here.host ? 1 : 0;
    endpoints.push_back({ranks[rank].local, {}});
    labels.push_back(ranks[rank].label);
    real_hosts.push_back(places[rank].host);
    all_have_rdma &= ranks[rank].has_rdma;
    cpu_limits.push_back(ranks[rank].cpu_limits);
  }
  const double cores = count_cores_of(bootstrap.rank, cpu_limits);
  oversubscribed_ = cores < 1;
  const bool one_host =
      std::count(real_hosts.begin(), real_hosts.end(), here.host) == bootstrap.size;
  if (!one_host && settings_.transport == TransportKind::shm)
    throw_invalid("the transport is shm, but the ranks are on several hosts");
  std::vector<NetCapabilities> capabilities;
  if (std::any_of(members_.begin(), members_.end(),
                  [&](const Member& other) { return other.host != members_[0].host; })) {
    capabilities = open_nics(rendezvous, one_host, {own.has_rdma, static_cast<int>(cores)},
                             all_have_rdma, endpoints);
  }
  connection_manager_.join(bootstrap.rank, key, std::move(endpoints), settings_.tls,
                           settings_.silence, settings_.log);
  if (!capabilities.empty()) choose_network(rendezvous, std::move(capabilities));
  if (bootstrap.size > 1)
    monitor_.emplace(
        connection_manager_,
        std::make_shared<JobLayout>(JobLayout{std::move(labels), std::move(real_hosts)}), settings_,
        decode<uint32_t>(encode(ranks[0].seed.derive("job id"))));
}

// Replaces `endpoints` by ones with TCP addresses, and returns what each rank can use.
std::vector<NetCapabilities> Job::open_nics(Rendezvous& rendezvous, bool one_host,
                                            NetCapabilities own, bool all_have_rdma,
                                            std::vector<Endpoint>& endpoints) {
  const Interfaces interfaces = one_host && settings_.interfaces.empty()
                                    ? loopback_only()
                                    : choose_interfaces(list_interfaces(), settings_.interfaces);
  connection_manager_.listen_on(interfaces, settings_.ports);
  for (size_t nic = 0; nic < interfaces.nics; ++nic) nics_.push_back(interfaces.all[nic].name);
  own.nics = static_cast<int>(nics_.size());
  if (wants_ucx(settings_, all_have_rdma)) {
    try {
      ucx_config_ = open_rails(settings_, nics_, static_cast<int>(members_.size()));
      own.rails = static_cast<int>(ucx_config_.rails.size());
      own.ucx_copies = ucx_config_.copies;
      own.ucx_is_rdma = ucx_config_.is_rdma;
    } catch (const Error& error) {
      own.why_no_ucx = message_of(error);
    }
  }

  endpoints.clear();
  std::vector<NetCapabilities> capabilities;
  for (NetInfo& net_info : decode_each<NetInfo>(
           rendezvous.exchange(encode(NetInfo{connection_manager_.endpoint(), own})))) {
    endpoints.push_back(std::move(net_info.endpoint));
    capabilities.push_back(std::move(net_info.capabilities));
  }
  return capabilities;
}

void Job::choose_network(Rendezvous& rendezvous, std::vector<NetCapabilities> ranks) {
  net_config_ = choose_net_config(settings_, ranks);
  if (net_config_.trial_rails > 0) {
    std::vector<int> all(ranks.size());
    std::iota(all.begin(), all.end(), 0);
    connection_manager_.open_group(kTrialGroup);
    RailTrial trial({&connection_manager_, {kTrialGroup}, all}, ucx_config_);
    // The other half of the timeout is for the rest of the connect.
    const auto failures = rendezvous.exchange(encode(
        trial.run(net_config_.trial_rails, std::min(settings_.silence, settings_.timeout / 2))));
    connection_manager_.close_group(kTrialGroup);
    for (size_t rank = 0; rank < ranks.size(); ++rank)
      ranks[rank].why_no_ucx = decode<std::string>(failures[rank]);
    net_config_ = choose_net_config(settings_, ranks);
  }
  if (!net_config_.ucx) ucx_config_ = {};
  static std::atomic_flag warned;
  if (rank() == 0 && !net_config_.warning.empty() && !warned.test_and_set())
    Log{settings_.log, 0}(LogLevel::warn, "{}", net_config_.warning);
}

}  // namespace tutti
