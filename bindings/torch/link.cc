#include "link.h"

#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <csignal>
#include <future>
#include <thread>

namespace tutti::pytorch {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

std::mutex links_mutex;
std::vector<std::weak_ptr<Link>> links;

}  // namespace

void throw_backend_error(const std::string& message) { C10_THROW_ERROR(DistBackendError, message); }

void check_signals() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

std::shared_ptr<Link> Link::make(Communicator comm, std::vector<int> global_ranks) {
  auto link = std::make_shared<Link>();
  link->comm_ = std::make_shared<Communicator>(std::move(comm));
  link->global_ranks_ = std::move(global_ranks);
  link->process_ = getpid();
  const std::lock_guard lock(links_mutex);
  std::erase_if(links, [](const auto& old) { return old.expired(); });
  links.push_back(link);
  return link;
}

void Link::close_all(bool abort_pending) {
  std::vector<std::shared_ptr<Link>> open;
  {
    const std::lock_guard lock(links_mutex);
    for (const auto& weak : links) {
      if (auto link = weak.lock(); link && link->process_ == getpid()) open.push_back(link);
    }
  }
  for (const auto& link : open) {
    if (abort_pending && link->pending_ > 0) link->abort();
  }
  for (const auto& link : open) link->close();
}

std::shared_ptr<Communicator> Link::comm() const {
  const std::lock_guard lock(mutex_);
  if (!comm_) throw_backend_error("tutti: the process group has been destroyed");
  return comm_;
}

std::string Link::describe(const Error& error) const {
  if (global_ranks_.empty()) return error.what();
  std::vector<int> culprits = error.job_ranks();
  for (int& rank : culprits) rank = global_ranks_.at(rank);
  std::string message = error.what();
  if (culprits == error.job_ranks()) return message;
  const std::string line = "\n  at fault in the job   ";
  return message.substr(0, message.rfind(line)) + line +
         (culprits.size() > 1 ? "ranks " : "rank ") + c10::Join(", ", culprits);
}

void Link::report(const Error& error) {
  if (error.code() != ErrorCode::invalid_argument && error.code() != ErrorCode::unsupported)
    reported_ = true;
  throw_backend_error(describe(error));
}

void Link::report_late(const Error& error) {
  if (reported_) return;
  using Late = std::pair<std::shared_ptr<Link>, std::string>;
  const auto raise = [](void* argument) {
    const std::unique_ptr<Late> late(static_cast<Late*>(argument));
    if (late->first->reported_.exchange(true)) return 0;
    const auto type = pybind11::module_::import("torch.distributed").attr("DistBackendError");
    PyErr_SetString(type.ptr(), late->second.c_str());
    return -1;
  };
  auto late = std::make_unique<Late>(shared_from_this(), describe(error));
  if (Py_AddPendingCall(raise, late.get()) == 0) std::ignore = late.release();
}

void Link::watch_replays() {
  if (watches_replays_.exchange(true)) return;
  // The thread inherits a mask that leaves all signals to the program's.
  sigset_t all;
  sigset_t previous;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &previous);
  const auto restore =
      c10::make_scope_exit([&] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); });
  std::thread([weak = weak_from_this()] {
    for (; const std::shared_ptr<Link> self = weak.lock(); std::this_thread::sleep_for(2ms)) {
      const std::lock_guard lock(self->mutex_);
      if (!self->comm_) return;
      try {
        self->comm_->check();
      } catch (const Error& error) {
        return self->report_late(error);
      }
    }
  }).detach();
}

bool Link::poll(const std::function<bool()>& is_done, std::chrono::milliseconds patience) {
  const auto start = Clock::now();
  for (auto checked = start; !is_done();) {
    const auto now = Clock::now();
    if (patience > 0ms && now - start > patience) return false;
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

void Link::run_interruptibly(const std::function<void()>& call) {
  std::future<void> result = std::async(std::launch::async, call);
  poll([&] { return result.wait_for(0s) == std::future_status::ready; });
  result.get();
}

void Link::follow(const Work& work, std::function<void(const Error*)> callback) {
  ++pending_;
  work.then([self = shared_from_this(), callback = std::move(callback)](const Error* error) {
    --self->pending_;
    callback(error);
  });
}

void Link::abort() {
  reported_ = true;
  const std::lock_guard lock(mutex_);
  if (comm_) comm_->abort();
}

void Link::close() {
  if (process_ != getpid()) return;
  std::optional<pybind11::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  std::shared_ptr<Communicator> last;  // Ends outside the lock, and waits for the callbacks.
  poll([&] { return pending_ == 0; });
  const std::lock_guard lock(mutex_);
  last.swap(comm_);
}

}  // namespace tutti::pytorch
