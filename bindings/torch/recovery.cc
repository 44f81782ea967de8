// Going on with other ranks: shrink and reconfigure.

#include <c10/util/hash.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "backend.h"

namespace tutti::pytorch {
namespace {

constexpr int kShrinkAbort = 1;  // dist.SHRINK_ABORT

int index_of(const std::vector<int>& ranks, int rank) {
  return static_cast<int>(std::find(ranks.begin(), ranks.end(), rank) - ranks.begin());
}

// The ranks of `all` that are not in `removed`.
std::vector<int> without(std::vector<int> all, const std::vector<int>& removed) {
  const std::set<int> lookup(removed.begin(), removed.end());
  std::erase_if(all, [&](int rank) { return lookup.contains(rank); });
  return all;
}

// Throws unless the survivors are those that the program wants to keep. All are job ranks.
void check_survivors(const std::vector<int>& members, const std::vector<int>& kept,
                     const std::vector<int>& survivors) {
  const auto fail = [&](ErrorCode code, const char* what, const std::vector<int>& job_ranks) {
    std::vector<int> ranks = job_ranks;
    for (int& rank : ranks) rank = index_of(members, rank);
    throw Error(code, c10::str(what, c10::Join(", ", ranks)), ranks, job_ranks);
  };
  if (const auto lost = without(kept, survivors); !lost.empty())
    fail(ErrorCode::peer_lost, "more ranks are lost; shrink again, and also exclude ", lost);
  if (const auto extra = without(survivors, kept); !extra.empty())
    fail(ErrorCode::mismatch, "ranks that this one excludes are shrinking too: ", extra);
}

}  // namespace

// The default group shrinks its job's root, which frees the ranks that wait in any other group.
Members Backend::agree_on_survivors() {
  const std::shared_ptr<CommHandle> group = handle();
  if (is_default_) return group->job()->shrink();
  std::unique_lock lock(mutex_);
  if (!connection_.survivors) {
    connection_.survivors = std::make_shared<Job>(
        Members{group->comm(Order::host), group->job_ranks()}, group->job()->has_gpus());
  }
  const std::shared_ptr<Job> survivors = connection_.survivors;
  lock.unlock();
  return survivors->shrink();
}

Backend::Ptr Backend::open_shrunk(std::shared_ptr<Job> job, const Members& kept,
                                  milliseconds timeout) {
  const std::vector<int> old_ranks = handle()->names().global_ranks;
  std::vector<int> global_ranks = is_default_ ? std::vector(old_ranks.size(), -1) : old_ranks;
  GroupOptions options(*options_);
  options.timeout = timeout;
  options.global_ranks_in_group.clear();
  for (int rank = 0; const int job_rank : kept.job_ranks) {
    if (is_default_)
      global_ranks[job_rank] = rank++;
    else
      options.global_ranks_in_group.push_back(global_ranks[job_rank]);
  }
  Ptr child = make_child(store_, kept.comm->rank(), kept.comm->size(), options, is_default_);
  // Until the new group exists, an error must name ranks by their old numbers.
  child->open_handle(std::move(job), kept, kept.job_ranks, child->names_with(old_ranks));
  child->handle()->renumber(std::move(global_ranks));
  return child;
}

Backend::Ptr Backend::go_on_with(const Members& survivors, milliseconds timeout) {
  const std::shared_ptr<CommHandle> group = handle();
  const std::shared_ptr<Job> job = group->job();
  const auto old_groups = is_default_ ? CommHandle::all(job.get()) : std::vector{group};
  Ptr child = open_shrunk(job, survivors, timeout);
  // Every survivor has left these groups, so their open calls cannot finish.
  for (const auto& old : old_groups) old->abort();
  for (const auto& old : old_groups) old->close();
  return child;
}

// After a failure the ranks must agree on who is left, so that at most one set goes on. A healthy
// group needs no agreement, which would wait for the excluded ranks to leave.
Backend::BasePtr Backend::shrink(const std::vector<int64_t>& excluded, int flags,
                                 const c10::intrusive_ptr<Options>& opts) {
  const std::shared_ptr<CommHandle> group = handle();
  const milliseconds timeout = opts ? opts->timeout : options_->timeout;
  std::vector<int> left_out;
  for (const int64_t rank : excluded) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_ && rank != rank_, "tutti: rank ", rank_, " of ",
                      size_, " cannot exclude rank ", rank);
    left_out.push_back(group->job_ranks()[rank]);
  }
  const std::vector<int> kept = without(group->job_ranks(), left_out);
  try {
    const std::shared_ptr<Job> job = group->job();
    const auto affected = is_default_ ? CommHandle::all(job.get()) : std::vector{group};
    std::optional<Members> members;
    try {
      if (std::none_of(affected.begin(), affected.end(),
                       [](const auto& one) { return one->find_failure().has_value(); }))
        members = job->root().subgroup(kept, timeout);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a member is lost, or knows of one.
    }
    if (!members) {
      const Members survivors = agree_on_survivors();
      check_survivors(group->job_ranks(), kept, survivors.job_ranks);
      return go_on_with(survivors, timeout);
    }
    if ((flags & kShrinkAbort) != 0 && group->is_busy()) group->abort();
    return open_shrunk(is_default_ ? std::make_shared<Job>(*members, job->has_gpus()) : job,
                       *members, timeout);
  } catch (const Error& error) {
    group->report(error);
  }
}

std::pair<Backend::Ptr, std::vector<int>> Backend::shrink_to_survivors() {
  const std::shared_ptr<CommHandle> group = handle();
  try {
    for (std::vector<int> tried;;) {
      const Members survivors = agree_on_survivors();
      std::vector<int> ranks;
      for (const int job_rank : survivors.job_ranks)
        ranks.push_back(index_of(group->job_ranks(), job_rank));
      try {
        return {go_on_with(survivors, options_->timeout), ranks};
      } catch (const Error& error) {
        // One of them has died since they agreed, so they agree again.
        if (error.code() != ErrorCode::peer_lost || std::exchange(tried, ranks) == ranks) throw;
      }
    }
  } catch (const Error& error) {
    group->report(error);
  }
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE
c10d::ReconfigureHandle Backend::get_reconfigure_handle() const { return member_name_; }

// Connects a new job, so the members may come from any groups that share this one's store.
Backend::WorkPtr Backend::reconfigure(const c10d::ReconfigureOptions& opts) {
  std::vector<std::string> members;
  std::visit([&](const auto& all) { members.assign(all.begin(), all.end()); }, opts.handles);
  const std::set<std::string> sorted(members.begin(), members.end());
  TORCH_CHECK(sorted.size() == members.size(), "tutti: the handles must be unique");
  if (!std::holds_alternative<std::vector<std::string>>(opts.handles))
    members.assign(sorted.begin(), sorted.end());
  std::vector<uint64_t> global_ranks;
  for (const std::string& member : members) {
    std::istringstream text(member.starts_with("tutti:") ? member.substr(6) : "");
    TORCH_CHECK(text >> global_ranks.emplace_back(), "tutti: \"", member, "\" is not its handle");
  }
  const auto own = std::find(members.begin(), members.end(), member_name_);
  TORCH_CHECK(own != members.end(), "tutti: this rank's handle is not in the list");
  {
    const std::lock_guard lock(mutex_);
    TORCH_CHECK(used_uuids_.insert(opts.uuid).second, "tutti: uuid ", opts.uuid,
                " was already used");
  }

  if (const auto old = find_handle()) {
    old->close(true);
    Connection none;
    const std::lock_guard lock(mutex_);
    std::swap(connection_, none);
  }
  rank_ = static_cast<int>(own - members.begin());
  size_ = static_cast<int>(members.size());
  sequence_ = 0;
  if (!is_default_) options_->global_ranks_in_group = global_ranks;
  // Ranks that were given different lists must not meet.
  const std::string prefix =
      c10::str("reconfigure/", opts.uuid, "/", c10::sha1(c10::Join(" ", members)).str());
  connect_through(c10::make_intrusive<c10d::PrefixStore>(prefix, store_),
                  opts.timeout.value_or(options_->timeout));
  const Request::Ptr done =
      make_request({c10d::OpType::UNKNOWN, "tutti:reconfigure", c10::kCPU, {}, {}});
  done->start_joining({});
  return done;
}
#endif

}  // namespace tutti::pytorch
