// Communicators made from another one.

#include <algorithm>

#include "api/impl.h"
#include "collective/health/diagnosis.h"

namespace tutti {
namespace {

std::vector<int> pick(const std::vector<int>& values, std::vector<int> indices) {
  for (int& index : indices) index = values[index];
  return indices;
}

// Fails a group that is being opened if `parent` fails: its other members may then never come.
class Tether final : private Probe {
 public:
  Tether(Health& parent, Health& child)
      : parent_(parent), child_(child), attachment_(parent, *this) {}

 private:
  void release() override { child_.fail(Failure::of(parent_.error()).passed_on()); }

  Health& parent_;
  Health& child_;
  Attachment attachment_;
};

class Counted {
 public:
  explicit Counted(std::atomic<int>& count) : count_(count) { ++count_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --count_; }

 private:
  std::atomic<int>& count_;
};

}  // namespace

std::unique_ptr<Communicator::Impl> Communicator::Impl::make_child(
    uint64_t id, const std::vector<int>& ranks) const {
  return std::make_unique<Impl>(group_.job(), id, pick(group_.job_ranks(), ranks), ranks);
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::open_child(uint64_t id,
                                                                   const std::vector<int>& ranks,
                                                                   bool meet) const {
  try {
    auto child = make_child(id, ranks);
    const Tether tether(*group_.health(), *child->group_.health());
    child->group_.open(meet, &group_);
    return child;
  } catch (...) {
    group_.health()->check();
    Failure failure = Failure::of(current_error());
    const Membership& members = *group_.health()->members();
    if (const std::vector<int> culprits = members.ranks_of(failure.culprits); !culprits.empty()) {
      failure.message = fmt::format("{} kept a new communicator from starting; in that one: {}",
                                    describe_ranks(culprits), failure.message);
    }
    throw members.localise(failure);
  }
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::split(int color, int key) {
  struct Wish {
    int color;
    int key;
  };
  const auto describe = [](Call& call) { call.collective = Collective::split; };
  return issue({}, describe, [&](const Call& call) {
    const std::vector<Wish> wishes = group_.gather_all(call, Wish{color, key});
    std::vector<int> members;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (wishes[rank].color == color) members.push_back(rank);
    }
    std::stable_sort(members.begin(), members.end(),
                     [&](int a, int b) { return wishes[a].key < wishes[b].key; });
    return open_child(mix(call.stamp, static_cast<uint64_t>(color)), members, false);
  });
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::subgroup(const std::vector<int>& ranks) {
  const Counted counted(unlocked_calls_);
  check();
  std::vector<bool> listed(group_.size());
  uint64_t list = mix(group_.id(), 0);
  for (const int rank : ranks) {
    check_rank(rank, group_.size(), "an entry of ranks");
    if (listed[rank]) refuse("ranks lists rank {} twice", rank);
    listed[rank] = true;
    list = mix(list + 1, rank);
  }
  if (!listed[group_.rank()])
    refuse("ranks does not list this rank ({}); only the members call subgroup", group_.rank());

  auto lock = lock_calls();
  const uint64_t id = mix(list, ++subgroups_[list]);
  lock.unlock();
  return open_child(id, ranks, true);  // Nothing else shows that all members came with this list.
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::shrink() try {
  const Counted counted(unlocked_calls_);
  refuse_a_reduce_function();
  Health& health = *group_.health();
  {
    const std::lock_guard lock(shrink_mutex_);
    if (shrinking_) refuse("shrink was already called on this communicator");
    shrinking_ = std::make_shared<Health>(0, health.members(), 0ms, false);
  }
  const Span span(group_, "shrink", [] { return std::string(); });
  if (group_.size() > 1) group_.job()->monitor()->pass_on_last_error(health);
  health.begin_closing();
  {
    // The program gets its buffers back, whether the calls finish or have failed.
    const auto lock = lock_calls();
    finish_queued_calls();
  }
  if (group_.size() > 1) return open_survivors();
  health.fail(called_shrink(0));
  auto alone = make_child(~group_.id(), {0});
  alone->group_.open(true);
  return alone;
} catch (...) {
  throw current_error();
}

// A rank that dies meanwhile fails the new group too, which then shrinks in turn. A rank that had
// already been handed that group meets the others there, when its program shrinks again.
std::unique_ptr<Communicator::Impl> Communicator::Impl::open_survivors() {
  MonitorThread& monitor = *group_.job()->monitor();
  const auto chain = std::make_shared<ShrinkChain>(ShrinkChain{{}, shrinking_});
  for (std::unique_ptr<Impl> failed;;) {
    const Group& current = failed ? failed->group_ : group_;
    std::unique_ptr<Impl> next;
    try {
      const RankSet survivors = monitor.shrink(*current.health(), chain);
      next = make_child(id_of_survivors(current.id(), survivors),
                        group_.health()->members()->ranks_of(survivors));
      const Tether tether(*shrinking_, *next->group_.health());
      next->group_.open(true, &current, true);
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

void Communicator::Impl::finish_queued_calls() {
  if (engine_) engine_->finish();
  post_.finish();
  group_.progress().drain();
}

void Communicator::Impl::abort() {
  const int rank = group_.rank();
  const Error error(ErrorCode::aborted, fmt::format("rank {} aborted the communicator", rank),
                    {rank});
  group_.health()->fail(error);
  const std::lock_guard lock(shrink_mutex_);
  if (shrinking_) shrinking_->fail(error);
}

}  // namespace tutti
