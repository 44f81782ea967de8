// Making and destroying process groups.

#include <iomanip>
#include <numeric>
#include <random>

#include "backend.h"

namespace tutti::pytorch {
namespace {

// "tutti:<global rank>:<random>". Sorting such names puts ranks in their first order.
std::string make_member_name(int rank, const c10d::Backend::Options& options) {
  const std::vector<uint64_t>& ranks = options.global_ranks_in_group;
  std::random_device random;
  return c10::str("tutti:", std::setfill('0'), std::setw(6),
                  rank < std::ssize(ranks) ? ranks[rank] : rank, ":", random(), "-", random());
}

}  // namespace

Backend::Backend(StorePtr store, int rank, int size, const Options& options, bool is_default,
                 bool has_gpu)
    : c10d::Backend(rank, size),
      store_(std::move(store)),
      options_(c10::make_intrusive<GroupOptions>(Options("tutti", options.timeout))),
      is_default_(is_default),
      has_gpu_(has_gpu),
      member_name_(make_member_name(rank, options)) {
  options_->group_name = options.group_name;
  options_->group_desc = options.group_desc;
  options_->global_ranks_in_group = options.global_ranks_in_group;
  init();
}

Backend::~Backend() {
  if (!connection_.handle) return;
  try {
    connection_.handle->close();
  } catch (const std::exception&) {
    connection_.handle->close();  // Ctrl-C aborted the pending calls, so this close does not block.
  }
}

std::shared_ptr<CommHandle> Backend::find_handle() const {
  const std::lock_guard lock(mutex_);
  return connection_.handle;
}

std::shared_ptr<CommHandle> Backend::handle() const {
  if (auto found = find_handle()) return found;
  const Error error(ErrorCode::invalid_argument,
                    "the process group has no members until reconfigure succeeds");
  std::rethrow_exception(to_python(error, names_with({})));
}

Names Backend::names_with(std::vector<int> global_ranks) const {
  return {options_->group_name, options_->group_desc, std::move(global_ranks)};
}

Backend::Ptr Backend::make_child(StorePtr store, int rank, int size, const Options& options,
                                 bool is_default) const {
  return c10::make_intrusive<Backend>(std::move(store), rank, size, options, is_default, has_gpu_);
}

void Backend::open(std::shared_ptr<Job> job, const Members& parent,
                   const std::vector<int>& job_ranks, std::vector<int> global_ranks) {
  const Names names = names_with(std::move(global_ranks));
  try {
    open_handle(std::move(job), parent, job_ranks, names);
  } catch (const Error& error) {
    std::rethrow_exception(to_python(error, names));
  }
}

void Backend::open_handle(std::shared_ptr<Job> job, const Members& parent,
                          const std::vector<int>& job_ranks, const Names& names) {
  Connection fresh;
  fresh.handle = CommHandle::open(std::move(job), parent, job_ranks, names, options_->timeout);
  fresh.handle->set_failure_hook([hooks = abort_hooks_] {
    std::unique_lock lock(hooks->mutex);
    const auto copies = hooks->by_id;
    lock.unlock();
    for (const auto& [id, hook] : copies) {
      try {
        (*hook)();
      } catch (const std::exception& error) {
        TORCH_WARN("tutti: an abort hook threw: ", error.what());
      }
    }
  });
  const std::lock_guard lock(mutex_);
  std::swap(connection_, fresh);
}

void Backend::connect() { connect_through(store_, options_->timeout); }

void Backend::connect_through(const StorePtr& store, milliseconds timeout) {
  const std::vector<uint64_t>& listed = options_->global_ranks_in_group;
  std::vector<int> global_ranks(listed.begin(), listed.end());
  if (std::ssize(global_ranks) != size_) {
    global_ranks.resize(size_);
    std::iota(global_ranks.begin(), global_ranks.end(), 0);
  }
  std::shared_ptr<Job> job;
  try {
    job = Job::connect(store, rank_, size_, has_gpu_, timeout, options_->timeout);
  } catch (const Error& error) {
    std::rethrow_exception(to_python(error, names_with(global_ranks)));
  }
  const Members root = job->root();
  open(std::move(job), root, root.job_ranks, std::move(global_ranks));
}

void Backend::join(Backend& default_group) {
  const std::shared_ptr<CommHandle> parent = default_group.handle();
  std::vector<int> job_ranks;
  for (const uint64_t rank : options_->global_ranks_in_group)
    job_ranks.push_back(parent->job_ranks().at(rank));
  try {
    open(parent->job(), parent->job()->root(), job_ranks, parent->names().global_ranks);
  } catch (const Error& error) {
    parent->report(error);
  }
}

Backend::BasePtr Backend::split(const StorePtr& store, const std::vector<int>& ranks,
                                const c10::intrusive_ptr<Options>& opts) {
  const auto own = std::find(ranks.begin(), ranks.end(), rank_);
  if (own == ranks.end()) return nullptr;
  const std::shared_ptr<CommHandle> parent = handle();
  const std::vector<int> global_ranks = parent->names().global_ranks;
  GroupOptions options(*opts);
  options.global_ranks_in_group.clear();
  std::vector<int> job_ranks;
  for (const int rank : ranks) {
    TORCH_CHECK_VALUE(rank >= 0 && rank < size_, "tutti: the group has no rank ", rank);
    job_ranks.push_back(parent->job_ranks()[rank]);
    options.global_ranks_in_group.push_back(global_ranks[job_ranks.back()]);
  }
  Ptr child = make_child(store, own - ranks.begin(), ranks.size(), options, false);
  try {
    child->open(parent->job(), parent->job()->root(), job_ranks, global_ranks);
  } catch (const Error& error) {
    parent->report(error);
  }
  return child;
}

// The ranks come from several jobs, so errors name them by their numbers in the new group.
Backend::BasePtr Backend::merge(const StorePtr& store, const c10::intrusive_ptr<Options>& opts,
                                const int& rank, const int& size) {
  GroupOptions options(*opts);
  options.global_ranks_in_group.clear();
  Ptr merged = make_child(store, rank, size, options, false);
  merged->connect();
  return merged;
}

}  // namespace tutti::pytorch
