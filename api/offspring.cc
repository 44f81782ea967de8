// Communicators made from another one.

#include <algorithm>

#include "api/impl.h"
#include "collective/health/verdict.h"

namespace tutti {
namespace {

std::vector<int> pick(const std::vector<int>& values, std::vector<int> indices) {
  for (int& index : indices) index = values[index];
  return indices;
}

// Fails a group that is being opened if `parent` fails: its other members may then never come.
class Tether final : private Probe {
 public:
  Tether(Health& parent, Health& child, const std::vector<int>& parent_ranks)
      : parent_(parent), child_(child), parent_ranks_(parent_ranks), attachment_(parent, *this) {}

 private:
  std::optional<Stall> stall() override { return std::nullopt; }
  void release() override {
    const Error& error = parent_.error();
    std::vector<int> culprits;
    for (int rank = 0; rank < std::ssize(parent_ranks_); ++rank) {
      if (std::binary_search(error.ranks().begin(), error.ranks().end(), parent_ranks_[rank]))
        culprits.push_back(rank);
    }
    child_.fail({error.code(), "in the parent communicator: " + message_of(error), culprits});
  }

  Health& parent_;
  Health& child_;
  const std::vector<int>& parent_ranks_;
  Attachment attachment_;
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
    const Tether tether(*group_.health(), *child->group_.health(), ranks);
    child->group_.open(meet);
    return child;
  } catch (...) {
    group_.health()->check();
    const Error error = current_error();
    if (error.ranks().empty()) throw Error(error);
    std::vector<int> culprits = pick(ranks, error.ranks());
    std::sort(culprits.begin(), culprits.end());
    throw Error(error.code(),
                fmt::format("{} kept a new communicator from starting; in that one: {}",
                            describe_ranks(culprits), message_of(error)),
                culprits);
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
  check();
  std::vector<bool> listed(group_.size());
  uint64_t list = group_.line_for(0);
  for (const int rank : ranks) {
    check_rank(rank, group_.size(), "an entry of ranks");
    if (listed[rank]) refuse("ranks lists rank {} twice", rank);
    listed[rank] = true;
    list = mix(list + 1, rank);
  }
  if (!listed[group_.rank()])
    refuse("ranks does not list this rank ({}); only the members call subgroup", group_.rank());

  std::unique_lock lock(mutex_);
  const uint64_t id = mix(list, ++subgroups_[list]);
  lock.unlock();
  return open_child(id, ranks, true);  // Nothing else shows that all members came with this list.
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::shrink() try {
  {
    const std::lock_guard lock(shrink_mutex_);
    if (shrinking_) refuse("shrink was already called on this communicator");
    shrinking_ = std::make_unique<Health>(0, 0, 0ms, false);
  }
  const Span span(group_, "shrink", [] { return std::string(); });
  if (!group_.health()->failed()) {
    const std::lock_guard lock(mutex_);
    finish_queued_calls();
  }
  if (group_.size() == 1) group_.health()->fail(called_shrink(0));

  // A rank that dies meanwhile fails the new group too, which then shrinks in turn. A rank that had
  // already been handed that group meets the others there, when its program shrinks again.
  std::unique_ptr<Impl> next;
  for (Survivors survivors;;) {
    const Group& failed = next ? next->group_ : group_;
    survivors = failed.size() == 1 ? Survivors{{0}}
                                   : group_.job()->monitor()->shrink(*failed.health(),
                                                                     survivors.rivals, *shrinking_);
    uint64_t id = ~failed.line_for(0);
    for (const int survivor : survivors.ranks) id = mix(id + 1, survivor);
    next = make_child(id, next ? pick(next->parent_ranks_, survivors.ranks) : survivors.ranks);
    try {
      const Tether tether(*shrinking_, *next->group_.health(), next->parent_ranks_);
      next->group_.open(true);
      return next;
    } catch (const Error& error) {
      shrinking_->check();
      if (error.ranks().empty()) throw;  // This rank's own trouble, which would only come again.
    }
  }
} catch (...) {
  throw current_error();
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
