#include "collective/host_comm.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/thresholds.h"
#include "transport/tcp/one_way_tcp.h"
#include "transport/topology/topology.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {
namespace {

// Purposes of lines. Those of device channels follow.
constexpr uint64_t kCollectives = 1;
constexpr uint64_t kP2p = 2;
constexpr uint64_t kLocalComm = 100;

constexpr int kDescriptorsAtOnce = 4;

int index_of(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

Hosts hosts_of(const Job& job, std::vector<int> ranks) {
  for (int& rank : ranks) rank = job.members()[rank].host;
  return Hosts(ranks);
}

std::vector<int> count_to(size_t size) {
  std::vector<int> numbers(size);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

HostComm::HostComm(std::shared_ptr<Job> job, ConnectionId connection_id,
                   const std::vector<int>& job_ranks, const HostComm* whole)
    : job_(std::move(job)),
      scope_{&job_->connection_manager(), connection_id, job_ranks},
      rank_(index_of(job_ranks, job_->rank())),
      hosts_(hosts_of(*job_, job_ranks)),
      comm_ranks_(whole != nullptr ? whole->hosts_.local_ranks(whole->rank_)
                                   : count_to(job_ranks.size())),
      log_{settings().log, job_->rank()},
      health_(whole != nullptr
                  ? whole->health_
                  : std::make_shared<Health>(
                        connection_id.group,
                        std::make_shared<Membership>(job_ranks, job_->members().size()),
                        settings().timeout, job_->oversubscribed())),
      callback_thread_(whole != nullptr ? whole->callback_thread_
                                        : std::make_shared<CallbackThread>(health_)),
      p2p_transports_(make_transports(kP2p, 0)),
      network_([this](int stripe) { return make_transports(kCollectives, stripe); },
               count_stripes(), job_->net_config().device_stripes, health_, settings(), rank_,
               size()),
      progress_(whole != nullptr ? whole->progress_
                                 : std::make_shared<Progress>(health_, callback_thread_)) {}

HostComm::HostComm(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks)
    : HostComm(std::move(job), ConnectionId{id}, job_ranks, nullptr) {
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
    if (with_barrier) barrier(call);
  } catch (...) {
    health_->raise(current_error());
  }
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
    remote = make_ucx_transport(scope);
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
  std::vector<std::string> ids(std::min<size_t>(stripes(), job_->nics().size()));
  for (int stripe = 0; stripe < std::ssize(ids); ++stripe)
    ids[stripe] = Topology::of_this_host().bus_id_of(job_->nics()[job_->nic_of(stripe)]);
  ids.resize(std::max<size_t>(ids.size(), 1));
  return ids;
}

void HostComm::set_up(const Call& call) {
  const auto share_memory = [&](HostComm& group) {
    group.memory_.emplace(group.share_segment(call, ShmSlots::segment_bytes(group.size())),
                          group.rank_, group.comm_ranks_, *health_, settings().algorithm);
  };
  if (on_one_host() && settings().route != RouteKind::network) share_memory(*this);
  if (hosts_.is_hierarchical()) {
    std::vector<int> local_ranks = hosts_.local_ranks(rank_);
    for (int& local_rank : local_ranks) local_rank = job_ranks()[local_rank];
    local_.reset(new HostComm(job_, scope_.connection_id.with(kLocalComm), local_ranks, this));
    if (local_->size() > 1) share_memory(*local_);
    hierarchy_.emplace(
        hosts_, rank_, static_cast<Stages&>(*this),
        Hierarchy::Limits{thresholds.host_shard_bytes, thresholds.hierarchy_scratch_bytes});
  }
  if (settings().make_transport) {
    p2p_transports_->prefer(connect_own_transport(call));
    network_.first_transports().prefer(connect_own_transport(call));
  }
  if (rank_ == 0 && on_one_host()) {
    log_(LogLevel::info, "{} ranks; host buffers take the {} route", size(),
         memory_ ? "memory" : "network");
  } else if (rank_ == 0) {
    log_(LogLevel::info, "{} ranks on {} hosts; host buffers take the network route, over {}",
         size(), hosts_.count(),
         job_->net_config().ucx
             ? "UCX"
             : fmt::format("TCP with up to {} connections to a peer", stripes()));
  }
}

std::byte* HostComm::scratch(size_t bytes) {
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return scratch_.data();
}

std::unique_ptr<Transport> HostComm::connect_own_transport(const Call& call) {
  std::unique_ptr<Transport> transport = settings().make_transport();
  if (!transport) throw_invalid("Config::make_transport returned null");
  std::string own = transport->address();
  const std::vector<size_t> lengths = gather_all(call, own.size());
  own.resize(*std::max_element(lengths.begin(), lengths.end()));
  std::string all(own.size() * size(), '\0');
  gather_bytes(call, own.data(), all.data(), own.size());
  std::vector<std::string> addresses(size());
  for (int peer = 0; peer < size(); ++peer)
    addresses[peer] = all.substr(peer * own.size(), lengths[peer]);
  transport->connect(rank_, addresses);
  return transport;
}

void HostComm::run(const Call& call, const Plan& plan) {
  if (size() == 1) {
    if (plan.bytes > 0) plan.load(0, plan.out, plan.bytes);
    if (plan.reduction.divisor != 1) plan.reduce({{plan.out}}, {{plan.out}}, plan.bytes);
  } else if (memory_ && plan.route != RouteKind::network) {
    memory_->run(call, plan);
  } else if (hierarchy_ && plan.team.ranks.empty() &&
             Hierarchy::serves(plan, settings().reproducible)) {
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

// A reduction, since a gather would connect every rank to every other.
void HostComm::barrier(const Call& call) {
  std::byte token{};
  run_now(call, {{.ranks = size(), .bytes = 1}, &token, &token});
}

void HostComm::gather_bytes(const Call& call, const void* own, void* all, size_t bytes) {
  run_now(call, {{.from = Role::owner, .ranks = size(), .bytes = bytes},
                 static_cast<const std::byte*>(own),
                 static_cast<std::byte*>(all)});
}

std::optional<Error> HostComm::attempt(const Call& call, const std::function<void()>& step) {
  struct Outcome {
    bool failed;
    ErrorCode code;
    std::array<char, 400> message;
  };
  Outcome own{};
  try {
    step();
  } catch (...) {
    const Error error = current_error();
    own = {true, error.code(), {}};
    message_of(error).copy(own.message.data(), own.message.size() - 1);
  }
  const std::vector<Outcome> all = gather_all(call, own);
  for (int rank = 0; rank < size(); ++rank) {
    if (all[rank].failed)
      return Error(all[rank].code,
                   fmt::format("rank {}: {}", comm_rank(rank), all[rank].message.data()),
                   {comm_rank(rank)}, {job_ranks()[rank]});
  }
  return std::nullopt;
}

void HostComm::give_descriptor(const Call& call, int peer, uint64_t purpose,
                               const Descriptor& own) const {
  try {
    job_->connection_manager().dial_local(job_ranks()[peer], scope_.connection_id.with(purpose),
                                          own);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) throw;
    Waiter(*health_, call).lose(comm_rank(peer), error);
  }
}

Descriptor HostComm::take_descriptor(const Call& call, int peer, uint64_t purpose) const {
  for (Waiter waiter(*health_, call);; std::this_thread::sleep_for(waiter.pause(comm_rank(peer)))) {
    if (auto taken = job_->connection_manager().answer_local(job_ranks()[peer],
                                                             scope_.connection_id.with(purpose)))
      return std::move(taken->payload);
  }
}

// A few at a time, since the kernel limits how many descriptors one user has on their way.
void HostComm::exchange_descriptors(const Call& call, const Descriptor& own,
                                    const std::function<void(int, Descriptor)>& take) {
  const uint64_t purpose = call.signature + ++handovers_;
  for (int first = 1; first < size(); first += kDescriptorsAtOnce) {
    const int end = std::min(first + kDescriptorsAtOnce, size());
    for (int step = first; step < end; ++step)
      give_descriptor(call, (rank_ + step) % size(), purpose, own);
    for (int step = first; step < end; ++step) {
      const int peer = (rank_ + size() - step) % size();
      take(peer, take_descriptor(call, peer, purpose));
    }
  }
}

Mapping HostComm::share_segment(const Call& call, size_t bytes) {
  const uint64_t purpose = call.signature + ++handovers_;
  const Descriptor segment = rank_ == 0 ? create_segment(bytes) : take_descriptor(call, 0, purpose);
  for (int peer = 1; peer < size() && rank_ == 0; ++peer)
    give_descriptor(call, peer, purpose, segment);
  return Mapping(segment);
}

}  // namespace tutti
