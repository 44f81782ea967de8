// Communicators made from another one.

#include <algorithm>

#include "api/impl.h"
#include "collective/health/diagnosis.h"
#include "collective/setup_steps.h"

namespace tutti {
namespace {

std::vector<int> pick(const std::vector<int>& values, std::vector<int> indices) {
  for (int& index : indices) index = values[index];
  return indices;
}

// Fails a communicator that is being opened if `parent` fails: its other members may then never
// come.
class ParentFailureLink final : private WatchedWait {
 public:
  ParentFailureLink(Health& parent, Health& child)
      : parent_(parent), child_(child), registration_(parent, *this) {}

 private:
  void unblock() override { child_.fail(Failure::of(parent_.error()).passed_on()); }

  Health& parent_;
  Health& child_;
  WaitRegistration registration_;
};

}  // namespace

std::unique_ptr<Communicator::Impl> Communicator::Impl::make_child(uint64_t id,
                                                                   const std::vector<int>& ranks,
                                                                   milliseconds timeout) const {
  return std::make_unique<Impl>(host_comm_.job(), id, pick(host_comm_.job_ranks(), ranks), ranks,
                                host_comm_.health()->timeout_or_default(timeout));
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::open_child(uint64_t id,
                                                                   const std::vector<int>& ranks,
                                                                   bool with_barrier,
                                                                   milliseconds timeout) const {
  try {
    auto child = make_child(id, ranks, timeout);
    const ParentFailureLink link(*host_comm_.health(), *child->host_comm_.health());
    child->host_comm_.open(with_barrier, &host_comm_);
    return child;
  } catch (...) {
    host_comm_.health()->check();
    Failure failure = Failure::of(current_error());
    const Membership& members = *host_comm_.health()->members();
    if (const std::vector<int> culprits = members.ranks_of(failure.culprits); !culprits.empty()) {
      failure.message = fmt::format("{} kept a new communicator from starting; in that one: {}",
                                    describe_ranks(culprits), failure.message);
    }
    throw members.localise(failure);
  }
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::split(int color, int key) {
  struct SplitKey {
    int color;
    int key;
  };
  const auto describe = [](Call& call) { call.collective = Collective::split; };
  return issue({}, describe, [&](const Call& call) {
    const std::vector<SplitKey> keys =
        SetupSteps{host_comm_, call}.gather_all(SplitKey{color, key});
    std::vector<int> members;
    for (int rank = 0; rank < host_comm_.size(); ++rank) {
      if (keys[rank].color == color) members.push_back(rank);
    }
    std::stable_sort(members.begin(), members.end(),
                     [&](int a, int b) { return keys[a].key < keys[b].key; });
    return open_child(mix(call.signature, static_cast<uint64_t>(color)), members, false);
  });
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::subgroup(const std::vector<int>& ranks,
                                                                 milliseconds timeout) {
  const CallGate::Unordered in_call(gate_);
  check();
  check_options({.timeout = timeout});
  throw_if_in_reduce_function();
  std::vector<bool> listed(host_comm_.size());
  uint64_t list = mix(host_comm_.id(), 0);
  for (const int rank : ranks) {
    check_rank(rank, host_comm_.size(), "an entry of ranks");
    if (listed[rank]) throw_invalid("ranks lists rank {} twice", rank);
    listed[rank] = true;
    list = mix(list + 1, rank);
  }
  if (!listed[host_comm_.rank()])
    throw_invalid("ranks does not list this rank ({}); only the members call subgroup",
                  host_comm_.rank());

  std::unique_lock lock(subgroups_mutex_);
  const uint64_t id = mix(list, ++subgroups_[list]);
  lock.unlock();
  // Nothing but a barrier shows that all members came with this list.
  return open_child(id, ranks, true, timeout);
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::shrink() try {
  const CallGate::Unordered in_call(gate_);
  throw_if_in_reduce_function();
  Health& health = *host_comm_.health();
  {
    const std::lock_guard lock(shrink_mutex_);
    if (shrinking_) throw_invalid("shrink was already called on this communicator");
    shrinking_ = std::make_shared<Health>(0, health.members(), 0ms, false);
  }
  const TraceScope scope(host_comm_, "shrink", [] { return std::string(); });
  if (host_comm_.size() > 1) host_comm_.job()->monitor()->pass_on_last_error(health);
  finalize();  // The program gets its buffers back, whether the calls finish or have failed.
  if (host_comm_.size() > 1) return open_survivors();
  health.fail(called_shrink(0));
  auto alone = make_child(~host_comm_.id(), {0});
  alone->host_comm_.open(true);
  return alone;
} catch (...) {
  throw current_error();
}

// A rank that dies meanwhile fails the new communicator too, which then shrinks in turn. A rank
// that had already been handed that one joins the others there, when its program shrinks again.
std::unique_ptr<Communicator::Impl> Communicator::Impl::open_survivors() {
  MonitorThread& monitor = *host_comm_.job()->monitor();
  const auto chain = std::make_shared<ShrinkChain>(ShrinkChain{{}, shrinking_});
  for (std::unique_ptr<Impl> failed;;) {
    const HostComm& current = failed ? failed->host_comm_ : host_comm_;
    std::unique_ptr<Impl> next;
    try {
      const RankSet survivors = monitor.shrink(*current.health(), chain);
      next = make_child(id_of_survivors(current.id(), survivors),
                        host_comm_.health()->members()->ranks_of(survivors));
      const ParentFailureLink link(*shrinking_, *next->host_comm_.health());
      next->host_comm_.open(true, &current, true);
      return next;
    } catch (...) {
      // An error that blames nobody is this rank's own trouble, which would only come again.
      const Error error = shrinking_->failed() ? shrinking_->error() : current_error();
      if (!next || shrinking_->failed() || error.job_ranks().empty()) {
        monitor.withdraw(*current.health(), Failure::of(error));
        throw Error(error);
      }
    }
    failed = std::move(next);
  }
}

void Communicator::Impl::finalize() {
  throw_if_in_reduce_function();
  host_comm_.health()->begin_closing();
  const auto lock = lock_calls();
  finish_queued_calls();
}

void Communicator::Impl::finish_queued_calls() {
  if (engine_) engine_->finish();
  host_p2p_.finish();
  host_comm_.progress().drain();
}

void Communicator::Impl::abort() {
  const int rank = host_comm_.rank();
  const Error error(ErrorCode::aborted, fmt::format("rank {} aborted the communicator", rank),
                    {rank});
  // Taken first: a thread that this failure wakes may shrink at once, and that must not be aborted.
  const std::lock_guard lock(shrink_mutex_);
  host_comm_.health()->fail(error);
  if (shrinking_) shrinking_->fail(error);
}

}  // namespace tutti
