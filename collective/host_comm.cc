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
constexpr uint64_t kPairs = 2;
constexpr uint64_t kLocalGroup = 100;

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

Group::Group(std::shared_ptr<Job> job, Line line, const std::vector<int>& job_ranks,
             const Group* whole)
    : job_(std::move(job)),
      lines_{&job_->switchboard(), line, job_ranks},
      rank_(index_of(job_ranks, job_->rank())),
      hosts_(hosts_of(*job_, job_ranks)),
      names_(whole != nullptr ? whole->hosts_.around(whole->rank_) : count_to(job_ranks.size())),
      log_{settings().log, job_->rank()},
      health_(whole != nullptr
                  ? whole->health_
                  : std::make_shared<Health>(
                        line.group, std::make_shared<Membership>(job_ranks, job_->members().size()),
                        settings().timeout, job_->crowded())),
      notifier_(whole != nullptr ? whole->notifier_ : std::make_shared<Notifier>(health_)),
      pair_mesh_(make_mesh(kPairs, 0)),
      network_([this](int stripe) { return make_mesh(kCollectives, stripe); }, count_stripes(),
               job_->fabric().device_stripes, health_, settings(), rank_, size()),
      progress_(whole != nullptr ? whole->progress_
                                 : std::make_shared<Progress>(health_, notifier_)) {}

Group::Group(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks)
    : Group(std::move(job), Line{id}, job_ranks, nullptr) {
  if (settings().route == RouteKind::memory && !on_one_host()) {
    refuse(
        "the route is memory, but the ranks are on several hosts, or the transport treats them so");
  }
}

void Group::open(bool meet, const Group* parent, bool by_shrink) {
  Call call{Collective::connect};
  health_->number(call);
  if (size() == 1) return;
  job_->switchboard().open_group(id());
  job_->monitor()->watch(health_, parent != nullptr ? parent->id() : 0, by_shrink);
  is_open_ = true;
  try {
    set_up(call);
    if (meet) barrier(call);
  } catch (...) {
    health_->raise(current_error());
  }
}

Group::~Group() { leave(); }

void Group::leave() {
  progress_->drain();
  notifier_->drain();
  if (!std::exchange(is_open_, false)) return;
  job_->monitor()->unwatch(*health_);
  job_->switchboard().close_group(id());
}

std::unique_ptr<Mesh> Group::make_mesh(uint64_t purpose, int stripe) const {
  std::vector<bool> on_this_host(size());
  for (int peer = 0; peer < size(); ++peer) on_this_host[peer] = shares_host(peer);
  const Lines lines{lines_.switchboard, lines_.line.with(purpose).with(stripe), lines_.job_ranks};
  std::unique_ptr<RemoteTransport> remote;
  if (job_->fabric().ucx)
    remote = make_ucx_transport(lines);
  else if (purpose == kPairs)
    remote = std::make_unique<OneWayTcp>(lines, job_->card_of(stripe));
  else
    remote = std::make_unique<TcpTransport>(lines, job_->card_of(stripe));
  return std::make_unique<Mesh>(lines, on_this_host, std::move(remote));
}

// Fewer in a large group, where a call may need a connection to every rank on each.
int Group::count_stripes() const {
  return on_one_host() ? 1 : std::clamp(256 / size(), 1, job_->fabric().stripes);
}

std::vector<std::string> Group::card_bus_ids() const {
  if (const Transport* own = network_.first_mesh().own()) return {own->pci_bus_id()};
  std::vector<std::string> ids(std::min<size_t>(stripes(), job_->cards().size()));
  for (int stripe = 0; stripe < std::ssize(ids); ++stripe)
    ids[stripe] = Topology::of_this_host().bus_id_of(job_->cards()[job_->card_of(stripe)]);
  ids.resize(std::max<size_t>(ids.size(), 1));
  return ids;
}

void Group::set_up(const Call& call) {
  const auto share_memory = [&](Group& group) {
    group.memory_.emplace(group.share_segment(call, Board::segment_bytes(group.size())),
                          group.rank_, group.names_, *health_, settings().algorithm);
  };
  if (on_one_host() && settings().route != RouteKind::network) share_memory(*this);
  if (hosts_.are_tiered()) {
    std::vector<int> neighbours = hosts_.around(rank_);
    for (int& neighbour : neighbours) neighbour = job_ranks()[neighbour];
    local_.reset(new Group(job_, lines_.line.with(kLocalGroup), neighbours, this));
    if (local_->size() > 1) share_memory(*local_);
    hierarchy_.emplace(hosts_, rank_, static_cast<Stages&>(*this),
                       Hierarchy::Limits{tuning.share_bytes, 4 * tuning.share_bytes});
  }
  if (settings().make_transport) {
    pair_mesh_->prefer(connect_own_transport(call));
    network_.first_mesh().prefer(connect_own_transport(call));
  }
  if (rank_ == 0 && on_one_host()) {
    log_(LogLevel::info, "{} ranks; host buffers take the {} route", size(),
         memory_ ? "memory" : "network");
  } else if (rank_ == 0) {
    log_(LogLevel::info, "{} ranks on {} hosts; host buffers take the network route, over {}",
         size(), hosts_.count(),
         job_->fabric().ucx ? "UCX"
                            : fmt::format("TCP with up to {} connections to a peer", stripes()));
  }
}

std::byte* Group::scratch(size_t bytes) {
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return scratch_.data();
}

std::unique_ptr<Transport> Group::connect_own_transport(const Call& call) {
  std::unique_ptr<Transport> transport = settings().make_transport();
  if (!transport) refuse("Config::make_transport returned null");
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

void Group::run(const Call& call, const Plan& plan) {
  if (size() == 1) {
    if (plan.bytes > 0) plan.load(0, plan.out, plan.bytes);
    if (plan.reduction.divisor != 1) plan.fold({{plan.out}}, {{plan.out}}, plan.bytes);
  } else if (memory_ && plan.route != RouteKind::network) {
    memory_->run(call, plan);
  } else if (hierarchy_ && plan.team.ranks.empty() &&
             Hierarchy::serves(plan, settings().reproducible)) {
    hierarchy_->run(call, plan);
  } else {
    network_.run(call, plan);
  }
}

void Group::run_now(const Call& call, const Plan& plan) {
  progress_->drain();
  health_->check();
  run(call, plan);
}

// A reduction, since a gather would connect every rank to every other.
void Group::barrier(const Call& call) {
  std::byte token{};
  run_now(call, {{.ranks = size(), .bytes = 1}, &token, &token});
}

void Group::gather_bytes(const Call& call, const void* own, void* all, size_t bytes) {
  run_now(call, {{.from = Party::owner, .ranks = size(), .bytes = bytes},
                 static_cast<const std::byte*>(own),
                 static_cast<std::byte*>(all)});
}

std::optional<Error> Group::attempt(const Call& call, const std::function<void()>& step) {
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
                   fmt::format("rank {}: {}", name_of(rank), all[rank].message.data()),
                   {name_of(rank)}, {job_ranks()[rank]});
  }
  return std::nullopt;
}

void Group::give_descriptor(const Call& call, int peer, uint64_t purpose,
                            const Descriptor& own) const {
  try {
    job_->switchboard().dial_local(job_ranks()[peer], lines_.line.with(purpose), own);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) throw;
    Waiter(*health_, call).lose(name_of(peer), error);
  }
}

Descriptor Group::take_descriptor(const Call& call, int peer, uint64_t purpose) const {
  for (Waiter waiter(*health_, call);; std::this_thread::sleep_for(waiter.pause(name_of(peer)))) {
    if (auto taken = job_->switchboard().answer_local(job_ranks()[peer], lines_.line.with(purpose)))
      return std::move(taken->payload);
  }
}

// A few at a time, since the kernel limits how many descriptors one user has on their way.
void Group::exchange_descriptors(const Call& call, const Descriptor& own,
                                 const std::function<void(int, Descriptor)>& take) {
  const uint64_t purpose = call.stamp + ++handovers_;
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

Mapping Group::share_segment(const Call& call, size_t bytes) {
  const uint64_t purpose = call.stamp + ++handovers_;
  const Descriptor segment = rank_ == 0 ? create_segment(bytes) : take_descriptor(call, 0, purpose);
  for (int peer = 1; peer < size() && rank_ == 0; ++peer)
    give_descriptor(call, peer, purpose, segment);
  return Mapping(segment);
}

}  // namespace tutti
