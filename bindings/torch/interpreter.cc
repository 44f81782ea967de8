#include "interpreter.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <thread>

namespace tutti::pytorch {
namespace {

// Each side writes its own and then reads the other's, so one of them sees both.
std::atomic<int> threads_in_python{0};
std::atomic<bool> has_left_python{false};

}  // namespace

void check_signals() {
  if (syscall(SYS_gettid) != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

bool poll(const std::function<bool()>& is_done, const std::function<void()>& on_interrupt,
          milliseconds timeout) {
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  for (auto checked = start; !is_done();) {
    const auto now = Clock::now();
    // In milliseconds: a timeout of centuries overflows the clock's nanoseconds.
    if (timeout > 0ms && std::chrono::floor<milliseconds>(now - start) >= timeout) return false;
    if (now - start < 1ms)
      std::this_thread::yield();
    else
      std::this_thread::sleep_for(std::min<Clock::duration>((now - start) / 32, 2ms));
    if (now - checked < 50ms) continue;
    checked = now;
    try {
      check_signals();
    } catch (...) {
      on_interrupt();
      throw;
    }
  }
  return true;
}

void run_interruptibly(const std::function<void()>& call,
                       const std::function<void()>& on_interrupt) {
  std::future<void> result = std::async(std::launch::async, call);
  poll([&] { return result.wait_for(0s) == std::future_status::ready; }, on_interrupt);
  result.get();
}

void start_thread(const char* name, std::function<void()> body) {
  // The new thread inherits this mask. A crash must still reach the program's handler.
  sigset_t blocked;
  sigset_t previous;
  sigfillset(&blocked);
  for (const int crash : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS})
    sigdelset(&blocked, crash);
  pthread_sigmask(SIG_BLOCK, &blocked, &previous);
  const auto restore =
      c10::make_scope_exit([&] { pthread_sigmask(SIG_SETMASK, &previous, nullptr); });
  std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  }).detach();
}

bool is_handling_an_error() {
  if (Py_IsInitialized() == 0) return false;
  const pybind11::gil_scoped_acquire gil;
  const pybind11::tuple info = pybind11::module_::import("sys").attr("exc_info")();
  const pybind11::object error = info[1];
  if (PyErr_GivenExceptionMatches(error.ptr(), PyExc_SystemExit) != 0)
    return pybind11::bool_(error.attr("code"));
  return !error.is_none() && PyErr_GivenExceptionMatches(error.ptr(), PyExc_GeneratorExit) == 0;
}

void with_python(const std::function<void()>& work) {
  ++threads_in_python;
  const auto leave = c10::make_scope_exit([] { --threads_in_python; });
  if (!has_left_python) work();
}

void leave_python() {
  has_left_python = true;
  while (threads_in_python > 0) std::this_thread::sleep_for(100us);
}

}  // namespace tutti::pytorch
