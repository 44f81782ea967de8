#include "collective/group.h"

#include <algorithm>

#include "core/error.h"

namespace tutti {
namespace {

int index_of(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

}  // namespace

Group::Group(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks)
    : job_(std::move(job)),
      lines_{&job_->switchboard(), id, job_ranks},
      rank_(index_of(job_ranks, job_->rank())),
      log_{settings().log, job_->rank()},
      health_(std::make_shared<Health>(id, settings().timeout, job_->crowded())),
      mesh_(make_mesh(1)),
      pair_mesh_(make_mesh(2)),
      network_(mesh_, *health_, settings(), rank_, size()),
      progress_(std::make_shared<Progress>(health_, notifier_)) {
  for (int peer = 0; peer < size(); ++peer) on_one_host_ &= shares_host(peer);
  if (settings().route == RouteKind::memory && !on_one_host_) {
    refuse(
        "the route is memory, but the ranks are on several hosts, or the transport treats them so");
  }
  if (size() == 1) return;
  job_->monitor()->watch(health_, rank_, job_ranks, log_);
  watched_ = true;
  Call call{Collective::connect};
  health_->number(call);
  try {
    set_up(call);
  } catch (...) {
    health_->fail(current_error());
    leave();
    health_->check();
  }
}

Group::~Group() { leave(); }

void Group::leave() {
  progress_->drain();
  notifier_->drain();
  if (std::exchange(watched_, false)) job_->monitor()->unwatch(*health_);
}

Mesh Group::make_mesh(uint64_t purpose) const {
  std::vector<bool> on_this_host(size());
  for (int peer = 0; peer < size(); ++peer) on_this_host[peer] = shares_host(peer);
  return {{lines_.switchboard, line_for(purpose), lines_.job_ranks}, on_this_host, job_->cards()};
}

void Group::set_up(const Call& call) {
  if (on_one_host_ && settings().route != RouteKind::network) {
    memory_.emplace(share_segment(call, Board::segment_bytes(size())), rank_, size(), *health_,
                    settings().algorithm);
  }
  if (settings().make_transport) {
    pair_mesh_.prefer(connect_own_transport(call));
    mesh_.prefer(connect_own_transport(call));
  }
  if (rank_ == 0)
    log_(LogLevel::info, "{} ranks; host buffers take the {} route", size(),
         memory_ ? "memory" : "network");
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
  } else if (memory_ && plan.out_bounds == nullptr) {
    memory_->run(call, plan);
  } else {
    network_.run(call, plan);
  }
}

void Group::gather_bytes(const Call& call, const void* own, void* all, size_t bytes) {
  progress_->drain();
  health_->check();
  run(call, {{.from = Party::owner, .ranks = size(), .bytes = bytes},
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
      return Error(all[rank].code, fmt::format("rank {}: {}", rank, all[rank].message.data()),
                   {rank});
  }
  return std::nullopt;
}

void Group::give_descriptor(const Call& call, int peer, uint64_t purpose,
                            const Descriptor& own) const {
  try {
    send_descriptor(
        job_->switchboard().dial(job_ranks()[peer], line_for(purpose), Switchboard::kLocal),
        own.get());
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) throw;
    Waiter(*health_, call).lose(peer, error);
  }
}

void Group::give_to_all(const Call& call, const Descriptor& own) {
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) give_descriptor(call, peer, call.stamp + handovers_, own);
  }
}

Descriptor Group::take_descriptor(const Call& call, int peer, uint64_t purpose) const {
  Waiter waiter(*health_, call);
  Descriptor socket;
  while (true) {
    if (!socket) socket = job_->switchboard().answer(job_ranks()[peer], line_for(purpose));
    if (auto taken = socket ? receive_descriptor(socket) : std::nullopt) {
      if (!*taken) waiter.lose(peer, {ErrorCode::peer_lost, "the connection was closed"});
      return std::move(*taken);
    }
    std::this_thread::sleep_for(waiter.pause(peer));
  }
}

std::vector<Descriptor> Group::exchange_descriptors(const Call& call, const Descriptor& own) {
  ++handovers_;
  give_to_all(call, own);
  std::vector<Descriptor> all(size());
  for (int peer = 0; peer < size(); ++peer) {
    if (peer != rank_) all[peer] = take_descriptor(call, peer, call.stamp + handovers_);
  }
  return all;
}

Mapping Group::share_segment(const Call& call, size_t bytes) {
  ++handovers_;
  const Descriptor segment =
      rank_ == 0 ? create_segment(bytes) : take_descriptor(call, 0, call.stamp + handovers_);
  if (rank_ == 0) give_to_all(call, segment);
  return Mapping(segment);
}

}  // namespace tutti
