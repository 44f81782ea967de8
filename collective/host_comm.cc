#include "collective/host_comm.h"

#include <algorithm>
#include <numeric>

#include "collective/setup_steps.h"
#include "core/error.h"
#include "core/thresholds.h"
#include "transport/tcp/one_way_tcp.h"
#include "transport/topology/topology.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {
namespace {

// What a connection is for, as part of its ConnectionId. 3 to 5 are in cuda/p2p/connection.cc.
constexpr uint64_t kCollectives = 1;
constexpr uint64_t kP2p = 2;
constexpr uint64_t kLocalComm = 100;
constexpr uint64_t kReplayComm = 101;

int index_of(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

Hosts hosts_of(const Job& job, std::vector<int> ranks) {
  for (int& rank : ranks) rank = job.members()[rank].host;
  return Hosts(ranks);
}

std::string describe_rails(const UcxConfig& config) {
  std::string devices;
  for (const Rail& rail : config.rails) devices += (devices.empty() ? "" : ", ") + rail.device;
  return devices.empty() ? "UCX_NET_DEVICES" : devices;
}

std::vector<int> count_to(size_t size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

HostComm::HostComm(std::shared_ptr<Job> job, ConnectionId connection_id,
                   const std::vector<int>& job_ranks, milliseconds timeout, const HostComm* whole)
    : job_(std::move(job)),
      scope_{&job_->connection_manager(), connection_id, job_ranks},
      rank_(index_of(job_ranks, job_->rank())),
      hosts_(hosts_of(*job_, job_ranks)),
      comm_ranks_(whole != nullptr && size() < whole->size()
                      ? whole->hosts_.local_ranks(whole->rank_)
                      : count_to(job_ranks.size())),
      log_{settings().log, job_->rank()},
      dispatch_log_(job_->trace(), log_, connection_id.group),
      health_(whole != nullptr ? whole->health_
                               : std::make_shared<Health>(connection_id.group,
                                                          std::make_shared<Membership>(
                                                              job_ranks, job_->members().size()),
                                                          timeout, job_->oversubscribed())),
      callback_thread_(whole != nullptr ? whole->callback_thread_
                                        : std::make_shared<CallbackThread>(health_)),
      p2p_transports_(make_transports(kP2p, 0)),
      network_([this](int stripe) { return make_transports(kCollectives, stripe); },
               count_stripes(), job_->net_config().device_stripes, health_, settings(), rank_,
               size()),
      progress_(whole != nullptr ? whole->progress_
                                 : std::make_shared<Progress>(health_, callback_thread_)) {}

HostComm::HostComm(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks,
                   milliseconds timeout)
    : HostComm(std::move(job), ConnectionId{id}, job_ranks, timeout, nullptr) {
  if (settings().route == RouteKind::memory && !on_one_host()) {
    throw_invalid(
        "the route is memory, but the ranks are on several hosts, or the transport treats them so");
  }
}

void HostComm::open(bool with_barrier, const HostComm* parent, bool by_shrink) {
  Call call{Collective::connect};
  health_->number(call);
  if (size() == 1) return;
  job_->connection_manager().open_group(id());
  job_->monitor()->watch(health_, parent != nullptr ? parent->id() : 0, by_shrink);
  is_open_ = true;
  try {
    set_up(call);
    if (with_barrier) SetupSteps{*this, call}.barrier();
  } catch (...) {
    health_->raise(current_error());
  }
}

std::unique_ptr<HostComm> HostComm::open_for_replays(const Call& call) const {
  std::unique_ptr<HostComm> comm(
      new HostComm(job_, scope_.connection_id.with(kReplayComm), job_ranks(), {}, this));
  comm->callback_thread_ = std::make_shared<CallbackThread>(health_);
  comm->progress_ = std::make_shared<Progress>(health_, comm->callback_thread_);
  comm->log_.level = std::min(log_.level, LogLevel::warn);  // Its routes have been logged.
  // Without a signature, ranks that replay different graphs get as far as comparing those.
  comm->set_up({.sequence = call.sequence, .timeout = call.timeout});
  return comm;
}

HostComm::~HostComm() { leave(); }

void HostComm::leave() {
  progress_->drain();
  callback_thread_->drain();
  if (!std::exchange(is_open_, false)) return;
  job_->monitor()->unwatch(*health_);
  job_->connection_manager().close_group(id());
}

std::unique_ptr<TransportSet> HostComm::make_transports(uint64_t purpose, int stripe) const {
  std::vector<bool> on_this_host(size());
  for (int peer = 0; peer < size(); ++peer) on_this_host[peer] = shares_host(peer);
  const ConnectionScope scope{scope_.connection_manager,
                              scope_.connection_id.with(purpose).with(stripe), scope_.job_ranks};
  std::unique_ptr<RemoteTransport> remote;
  if (job_->net_config().ucx)
    remote = make_ucx_transport(scope, job_->ucx_config(), job_->nic_of(stripe));
  else if (purpose == kP2p)
    remote = std::make_unique<OneWayTcp>(scope, job_->nic_of(stripe));
  else
    remote = std::make_unique<TcpTransport>(scope, job_->nic_of(stripe));
  return std::make_unique<TransportSet>(scope, on_this_host, std::move(remote));
}

int HostComm::count_stripes() const {
  if (on_one_host()) return 1;
  return std::clamp(thresholds.max_connections / size(), 1, job_->net_config().stripes);
}

std::vector<std::string> HostComm::nic_bus_ids() const {
  if (const Transport* own = network_.first_transports().own()) return {own->pci_bus_id()};
  const std::vector<Rail>& rails = job_->ucx_config().rails;
  std::vector<std::string> ids(
      std::min<size_t>(stripes(), rails.empty() ? job_->nics().size() : rails.size()));
  for (int stripe = 0; stripe < std::ssize(ids); ++stripe) {
    const int nic = job_->nic_of(stripe);
    ids[stripe] =
        rails.empty() ? Topology::of_this_host().bus_id_of(job_->nics()[nic]) : rails[nic].bus_id;
  }
  ids.resize(std::max<size_t>(ids.size(), 1));
  return ids;
}

void HostComm::register_with_nics(const void* data, size_t bytes) const {
  if (!on_one_host() && bytes >= thresholds.posted_bytes)
    register_with_ucx(job_->ucx_config(), data, bytes);
}

// Each message registers its own range. But UCX merges ranges that share a page and registers them
// anew, so a long buffer would take quadratic time unless it is registered whole first.
void HostComm::register_buffers(const Plan& plan) const {
  const int rank = plan.team.index_or(rank_);
  const auto end_of = [](Range part) { return part.begin + part.size; };
  const int last = plan.ranks - 1;
  if (plan.to == Role::owner && plan.is_source(rank))
    register_with_nics(plan.in, end_of(plan.part(last)));
  if (plan.from == Role::owner && plan.is_target(rank))
    register_with_nics(plan.out, end_of(plan.out_part(last)));
  if (plan.has_parts()) return;
  if (plan.is_target(rank)) register_with_nics(plan.out, plan.bytes);
  if (plan.reduces() && plan.in != plan.out) register_with_nics(plan.in, plan.bytes);
}

void HostComm::set_up(const Call& call) {
  const auto share_memory = [&](HostComm& comm) {
    comm.memory_.emplace(SetupSteps{comm, call}.share_segment(ShmSlots::segment_bytes(comm.size())),
                         comm.rank_, comm.comm_ranks_, *health_, settings().algorithm);
    failure_flag_ = &comm.memory_->failure_flag();
  };
  if (on_one_host() && settings().route != RouteKind::network) {
    share_memory(*this);
  } else if (on_one_host()) {
    flag_segment_ = SetupSteps{*this, call}.share_segment(sizeof *failure_flag_);
    failure_flag_ = flag_segment_.as<std::atomic<int>>();
  }
  if (hosts_.is_hierarchical()) {
    std::vector<int> local_ranks = hosts_.local_ranks(rank_);
    for (int& local_rank : local_ranks) local_rank = job_ranks()[local_rank];
    local_.reset(new HostComm(job_, scope_.connection_id.with(kLocalComm), local_ranks, {}, this));
    if (local_->size() > 1) share_memory(*local_);
    hierarchy_.emplace(hosts_, rank_, *local_, network_, health_);
  }
  if (settings().make_transport) {
    p2p_transports_->prefer(connect_own_transport(call));
    network_.first_transports().prefer(connect_own_transport(call));
  }
  if (rank_ == 0 && on_one_host()) {
    log_(LogLevel::info, "{} ranks; host buffers take the {} route", size(),
         memory_ ? "memory" : "network");
  } else if (rank_ == 0) {
    log_(LogLevel::info, "{} ranks on {} hosts; host buffers take the network route, over {}{}",
         size(), hosts_.count(),
         settings().make_transport ? "Config::make_transport where it reaches, and otherwise " : "",
         job_->net_config().ucx
             ? "UCX on " + describe_rails(job_->ucx_config())
             : fmt::format("TCP with up to {} connections to a peer", stripes()));
  }
}

std::unique_ptr<Transport> HostComm::connect_own_transport(const Call& call) {
  std::unique_ptr<Transport> transport = settings().make_transport();
  if (!transport) throw_invalid("Config::make_transport returned null");
  transport->connect(rank_, SetupSteps{*this, call}.gather_strings(transport->address()));
  return transport;
}

void HostComm::run(const Call& call, const Plan& plan) {
  const auto stop = [](Recorder* recorder) { recorder->set_running(0); };
  const std::unique_ptr<Recorder, decltype(stop)> running(&health_->recorder());
  running->set_running(call.sequence);
  if (job_->ucx_config().is_rdma) register_buffers(plan);
  if (size() == 1) {
    plan.log_dispatch(call, {kLocalRoute});
    if (plan.bytes > 0) plan.load(0, plan.out, plan.bytes);
    if (plan.reduction.divisor != 1) plan.reduce({{plan.out}}, {{plan.out}}, plan.bytes);
  } else if (memory_ && plan.whole.route != RouteKind::network) {
    memory_->run(call, plan);
  } else if (hierarchy_ && plan.team.ranks.empty() &&
             Hierarchy::serves(plan, settings().reproducible)) {
    plan.log_dispatch(call, {name(RouteKind::network), Hierarchy::kName});
    hierarchy_->run(call, plan);
  } else {
    network_.run(call, plan);
  }
}

void HostComm::run_now(const Call& call, const Plan& plan) {
  progress_->drain();
  health_->check();
  run(call, plan);
}

}  // namespace tutti
