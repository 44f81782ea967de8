#include "comm_handle.h"

#include <c10/util/Exception.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <cstdlib>
#include <thread>

namespace tutti::pytorch {
namespace {

// How long a rank that is leaving after an error waits for its open calls.
constexpr auto kGraceAfterError = 1s;

std::mutex all_handles_mutex;
std::vector<std::weak_ptr<CommHandle>> all_handles;

thread_local bool in_callback = false;

[[noreturn]] void throw_destroyed() {
  throw Error(ErrorCode::invalid_argument, "the process group has been destroyed");
}

// Runs and destroys `callback`. Once Python is shutting down it leaks, with the tensors it holds.
void deliver(CommHandle::Callback* callback, const std::exception_ptr& failure) {
  with_python([&] {
    const bool outer = std::exchange(in_callback, true);
    try {
      const std::unique_ptr<CommHandle::Callback> owned(callback);
      (*owned)(failure);
    } catch (const std::exception& error) {
      TORCH_WARN("tutti: a callback threw: ", error.what());
    }
    in_callback = outer;
  });
}

}  // namespace

std::shared_ptr<CommHandle> CommHandle::open(std::shared_ptr<Job> job, const Members& parent,
                                             const std::vector<int>& job_ranks, Names names,
                                             milliseconds timeout) {
  auto handle = std::make_shared<CommHandle>();
  const Order last = job->has_gpus() ? Order::device_messages : Order::host;
  for (int order = 0; order <= static_cast<int>(last); ++order)
    handle->comms_.push_back(parent.subgroup(job_ranks, timeout).comm);
  handle->job_ = std::move(job);
  handle->job_ranks_ = job_ranks;
  handle->names_ = std::move(names);
  handle->waited_to_open_.resize(job_ranks.size());
  handle->waited_to_open_ = handle->counters().waited;
  handle->pid_ = getpid();
  const std::lock_guard lock(all_handles_mutex);
  std::erase_if(all_handles, [](const auto& old) { return old.expired(); });
  all_handles.push_back(handle);
  return handle;
}

std::vector<std::shared_ptr<CommHandle>> CommHandle::all(const Job* job) {
  std::vector<std::shared_ptr<CommHandle>> found;
  const std::lock_guard lock(all_handles_mutex);
  for (const auto& weak : all_handles) {
    const auto handle = weak.lock();
    if (!handle || handle->pid_ != getpid()) continue;
    const std::lock_guard own_lock(handle->mutex_);
    if (handle->job_ && (job == nullptr || handle->job_.get() == job)) found.push_back(handle);
  }
  return found;
}

// Whether to wait for a slow peer depends on the exit status, which Python's atexit is not told.
// So a group that stays busy is left to a handler of the C library, which runs after Python ends.
void CommHandle::close_all() {
  using Handles = std::vector<std::shared_ptr<CommHandle>>;
  // Idle groups first: a peer that waits in one of them must not keep this rank's other calls open.
  const auto close_idle = [] {
    for (const auto& handle : all()) {
      if (!handle->is_busy()) handle->close();
    }
    return all().empty();
  };
  if (pytorch::poll(
          close_idle,
          [] {
            for (const auto& handle : all()) handle->abort();
          },
          kGraceAfterError))
    return;
  leave_python();
  auto busy = std::make_unique<Handles>(all());
  for (const auto& handle : *busy) handle->closes_at_exit_ = true;
  const auto finish = [](int status, void* argument) {
    const Handles& handles = *static_cast<Handles*>(argument);
    for (const auto& handle : handles) {
      if (status != 0 && handle->is_busy()) handle->abort();
    }
    for (const auto& handle : handles) handle->finish_closing();
  };
  on_exit(finish, busy.release());
}

std::shared_ptr<Job> CommHandle::job() const {
  const std::lock_guard lock(mutex_);
  if (!job_) throw_destroyed();
  return job_;
}

std::shared_ptr<Communicator> CommHandle::comm(Order order) const {
  const std::lock_guard lock(mutex_);
  if (comms_.empty()) throw_destroyed();
  return comms_[std::min(static_cast<size_t>(order), comms_.size() - 1)];
}

CommHandle::Comms CommHandle::comms() const {
  const std::lock_guard lock(mutex_);
  return comms_;
}

Names CommHandle::names() const {
  const std::lock_guard lock(mutex_);
  return names_;
}

std::vector<int> CommHandle::global_ranks() const {
  std::vector<int> ranks = job_ranks_;
  const std::lock_guard lock(mutex_);
  for (int& rank : ranks) rank = names_.global_ranks[rank];
  return ranks;
}

void CommHandle::renumber(std::vector<int> global_ranks) {
  const std::lock_guard lock(mutex_);
  names_.global_ranks = std::move(global_ranks);
}

void CommHandle::rename(const std::string& name) {
  const std::lock_guard lock(mutex_);
  names_.group = name;
}

Counters CommHandle::counters() const {
  const Comms open = comms();
  if (open.empty()) throw_destroyed();
  Counters total;
  for (const auto time : waited_to_open_) total.waited.push_back(-time);
  for (const auto& comm : open) {
    const Counters part = comm->counters();
    total.calls += part.calls;
    total.bytes += part.bytes;
    for (size_t rank = 0; rank < job_ranks_.size(); ++rank) total.waited[rank] += part.waited[rank];
  }
  return total;
}

void CommHandle::check() const {
  for (const auto& comm : comms()) comm->check();
}

std::optional<Error> CommHandle::find_failure() const try {
  check();
  return std::nullopt;
} catch (const Error& error) {
  return error;
}

void CommHandle::note_failure() {
  if (!reported_.exchange(true) && failure_hook_ && !closes_at_exit_) failure_hook_();
}

std::exception_ptr CommHandle::translate(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const Error& error) {
    // A call may end in an error of its own, such as a wait that is over.
    if (!is_refusal(error) && find_failure()) note_failure();
    return to_python(error, names());
  } catch (...) {
    return failure;
  }
  return nullptr;
}

void CommHandle::report(const Error& error) {
  std::rethrow_exception(translate(std::make_exception_ptr(error)));
}

void CommHandle::report_async(const std::exception_ptr& failure) {
  if (reported_) return;
  using AsyncError = std::pair<std::shared_ptr<CommHandle>, std::exception_ptr>;
  const auto raise = [](void* argument) {
    const std::unique_ptr<AsyncError> pending(static_cast<AsyncError*>(argument));
    const auto& [handle, cause] = *pending;
    if (handle->reported_) return 0;
    handle->note_failure();
    torch::translate_exception_to_python(handle->translate(cause));
    return -1;
  };
  auto pending = std::make_unique<AsyncError>(shared_from_this(), failure);
  if (Py_AddPendingCall(raise, pending.get()) == 0) std::ignore = pending.release();
}

void CommHandle::watch_replays() {
  if (watches_replays_.exchange(true)) return;
  start_thread("tutti-replays", [weak = weak_from_this()] {
    for (; const std::shared_ptr<CommHandle> self = weak.lock(); std::this_thread::sleep_for(2ms)) {
      // Under the lock, so that this thread never holds the last reference to a communicator.
      const std::lock_guard lock(self->mutex_);
      if (self->comms_.empty()) return;
      try {
        for (const auto& comm : self->comms_) comm->check();
      } catch (const Error&) {
        return with_python([&] { self->report_async(std::current_exception()); });
      }
    }
  });
}

bool CommHandle::poll(const std::function<bool()>& is_done, milliseconds timeout) {
  return pytorch::poll(
      is_done, [this] { abort(); }, timeout);
}

void CommHandle::run_interruptibly(const std::function<void()>& call) {
  pytorch::run_interruptibly(call, [this] { abort(); });
}

void CommHandle::submit(std::function<void()> call, Callback callback) {
  std::atomic<int>& count = open_calls_[static_cast<int>(Kind::host_collective)];
  ++count;
  queue_->submit([self = shared_from_this(), &count, call = std::move(call),
                  callback = new Callback(std::move(callback))] {
    std::exception_ptr failure;
    try {
      call();
    } catch (...) {
      failure = std::current_exception();
    }
    deliver(callback, failure);
    --count;
  });
}

void CommHandle::on_completion(const Work& work, Kind kind, Callback callback) {
  std::atomic<int>& count = open_calls_[static_cast<int>(kind)];
  ++count;
  work.then([self = shared_from_this(), &count,
             callback = new Callback(std::move(callback))](const Error* error) {
    deliver(callback, error != nullptr ? std::make_exception_ptr(*error) : nullptr);
    --count;
  });
}

bool CommHandle::wait_for_queue(milliseconds timeout) {
  return in_callback || pid_ != getpid() ||
         poll([&] { return count_open(Kind::host_collective) == 0; }, timeout);
}

void CommHandle::wait_for_collectives() {
  if (!in_callback) poll([&] { return count_open(Kind::device_collective) == 0; });
}

int CommHandle::count_open(Kind last) const {
  int count = 0;
  for (int kind = 0; kind <= static_cast<int>(last); ++kind) count += open_calls_[kind];
  return count;
}

bool CommHandle::is_in_callback() { return in_callback; }

void CommHandle::abort() {
  const Comms open = comms();
  for (const auto& comm : open) comm->abort();
  if (!open.empty()) note_failure();
}

void CommHandle::close(bool after_error) {
  if (pid_ != getpid() || closes_at_exit_) return;
  if (in_callback) {  // Closing waits for the callbacks.
    return start_thread("tutti-close",
                        [self = shared_from_this(), after_error] { self->close(after_error); });
  }
  std::optional<pybind11::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  if (after_error && !poll([&] { return !is_busy(); }, kGraceAfterError)) abort();
  finish_closing();
}

void CommHandle::finish_closing() {
  if (pid_ != getpid()) return;
  std::shared_ptr<Job> job;  // It must close after its groups, and both after unlocking.
  Comms open = comms();
  if (open.empty()) return;
  is_closing_ = true;
  wait_for_queue();
  run_interruptibly([&] {
    for (const auto& comm : open) comm->finalize();
  });
  poll([&] { return count_open(Kind::host_receive) == 0; });
  const std::lock_guard lock(mutex_);
  comms_.clear();
  job.swap(job_);
}

}  // namespace tutti::pytorch
