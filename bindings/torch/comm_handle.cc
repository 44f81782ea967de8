#include "comm_handle.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <thread>

namespace tutti::pytorch {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

std::mutex all_handles_mutex;
std::vector<std::weak_ptr<CommHandle>> all_handles;

}  // namespace

void throw_backend_error(const std::string& message) { C10_THROW_ERROR(DistBackendError, message); }

void check_signals() {
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

std::shared_ptr<CommHandle> CommHandle::make(Communicator comm, std::vector<int> global_ranks) {
  auto handle = std::make_shared<CommHandle>();
  handle->comm_ = std::make_shared<Communicator>(std::move(comm));
  handle->global_ranks_ = std::move(global_ranks);
  handle->pid_ = getpid();
  const std::lock_guard lock(all_handles_mutex);
  std::erase_if(all_handles, [](const auto& old) { return old.expired(); });
  all_handles.push_back(handle);
  return handle;
}

void CommHandle::close_all(bool abort_pending) {
  std::vector<std::shared_ptr<CommHandle>> open;
  {
    const std::lock_guard lock(all_handles_mutex);
    for (const auto& weak : all_handles) {
      if (auto handle = weak.lock(); handle && handle->pid_ == getpid()) open.push_back(handle);
    }
  }
  for (const auto& handle : open) {
    if (abort_pending && handle->pending_ > 0) handle->abort();
  }
  for (const auto& handle : open) handle->close();
}

std::shared_ptr<Communicator> CommHandle::comm() const {
  const std::lock_guard lock(mutex_);
  if (!comm_) throw_backend_error("tutti: the process group has been destroyed");
  return comm_;
}

std::string CommHandle::describe(const Error& error) const {
  if (global_ranks_.empty()) return error.what();
  std::vector<int> faulty_ranks = error.job_ranks();
  for (int& rank : faulty_ranks) rank = global_ranks_.at(rank);
  std::string message = error.what();
  if (faulty_ranks == error.job_ranks()) return message;
  const std::string line = "\n  at fault in the job   ";
  return message.substr(0, message.rfind(line)) + line +
         (faulty_ranks.size() > 1 ? "ranks " : "rank ") + c10::Join(", ", faulty_ranks);
}

void CommHandle::report(const Error& error) {
  if (error.code() != ErrorCode::invalid_argument && error.code() != ErrorCode::unsupported)
    reported_ = true;
  throw_backend_error(describe(error));
}

void CommHandle::report_async(const Error& error) {
  if (reported_) return;
  using AsyncError = std::pair<std::shared_ptr<CommHandle>, std::string>;
  const auto raise = [](void* argument) {
    const std::unique_ptr<AsyncError> pending(static_cast<AsyncError*>(argument));
    if (pending->first->reported_.exchange(true)) return 0;
    const auto type = pybind11::module_::import("torch.distributed").attr("DistBackendError");
    PyErr_SetString(type.ptr(), pending->second.c_str());
    return -1;
  };
  auto pending = std::make_unique<AsyncError>(shared_from_this(), describe(error));
  if (Py_AddPendingCall(raise, pending.get()) == 0) std::ignore = pending.release();
}

void CommHandle::watch_replays() {
  if (watches_replays_.exchange(true)) return;
  // The new thread inherits this mask, so all signals go to the program's own threads.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &previous);
  const auto restore =
      c10::make_scope_exit([&] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); });
  std::thread([weak = weak_from_this()] {
    for (; const std::shared_ptr<CommHandle> self = weak.lock(); std::this_thread::sleep_for(2ms)) {
      const std::lock_guard lock(self->mutex_);
      if (!self->comm_) return;
      try {
        self->comm_->check();
      } catch (const Error& error) {
        return self->report_async(error);
      }
    }
  }).detach();
}

bool CommHandle::poll(const std::function<bool()>& is_done, std::chrono::milliseconds timeout) {
  const auto start = Clock::now();
  for (auto checked = start; !is_done();) {
    const auto now = Clock::now();
    if (timeout > 0ms && now - start > timeout) return false;
    if (now - start < 1ms)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 32, 2ms));
    if (now - checked < 50ms) continue;
    checked = now;
    try {
      check_signals();
    } catch (...) {
      abort();
      throw;
    }
  }
  return true;
}

void CommHandle::run_interruptibly(const std::function<void()>& call) {
  std::future<void> result = std::async(std::launch::async, call);
  poll([&] { return result.wait_for(0s) == std::future_status::ready; });
  result.get();
}

void CommHandle::on_completion(const Work& work, std::function<void(const Error*)> callback) {
  ++pending_;
  work.then([self = shared_from_this(), callback = std::move(callback)](const Error* error) {
    --self->pending_;
    callback(error);
  });
}

void CommHandle::abort() {
  reported_ = true;
  const std::lock_guard lock(mutex_);
  if (comm_) comm_->abort();
}

void CommHandle::close() {
  if (pid_ != getpid()) return;
  std::optional<pybind11::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  std::shared_ptr<Communicator> last;  // Destroyed after unlocking: that waits for callbacks.
  poll([&] { return pending_ == 0; });
  const std::lock_guard lock(mutex_);
  last.swap(comm_);
}

}  // namespace tutti::pytorch
