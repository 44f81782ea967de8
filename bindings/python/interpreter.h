#pragma once

// Living beside the interpreter: its GIL, its signal handlers and its exit.

#include <unistd.h>

#include <functional>
#include <optional>
#include <string_view>

#include <nanobind/nanobind.h>

#include "core/clock.h"
#include "core/wait_hook.h"

namespace tutti::python {

namespace nb = nanobind;

// For a call of Python's C API that may take the GIL, as all do that run Python code. During exit,
// Python before 3.14 ends a daemon thread there with pthread_exit. Unwinding our frames without the
// GIL would crash, so the thread sleeps until the process ends. A `catch` cannot do that while
// another exception is being handled, and inlined into a `noexcept` function nothing can.
template <class Function>
[[gnu::noinline]] auto guarded(Function function) {
  struct SleepIfUnwound {
    ~SleepIfUnwound() {
      while (!has_returned) pause();
    }
    bool has_returned = false;
  } guard;
  if constexpr (std::is_void_v<decltype(function())>) {
    function();
    guard.has_returned = true;
  } else {
    const auto result = function();
    guard.has_returned = true;
    return result;
  }
}

// The same for a call that returns a new reference. Throws Python's error.
template <class Function>
nb::object guarded_object(Function function) {
  PyObject* result = guarded(function);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

template <class... Objects>
nb::object call_python(nb::handle function, const Objects&... arguments) {
  return guarded_object(
      [&] { return PyObject_CallFunctionObjArgs(function.ptr(), arguments.ptr()..., nullptr); });
}

// Null if there is none.
nb::object find_attribute(nb::handle object, const char* name);

// Whether the name of the object's type, or of a base, begins so. This needs no import.
bool has_type_named(nb::handle object, std::string_view prefix);

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil() { acquire(); }

 protected:
  void acquire() const {
    guarded([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

// Releases the GIL, and runs Python's signal handlers whenever the library has waited for a while.
// Once one has raised, each further wait calls `interrupt`.
class Interruptible : private WithoutGil, private WaitHook {
 protected:
  // `raised` gets the handler's exception. It must outlive this object, to be freed with the GIL.
  explicit Interruptible(std::optional<nb::python_error>& raised) : raised_(raised) {}
  ~Interruptible() = default;

  virtual void interrupt() = 0;
  virtual void before_handlers() {}
  virtual void after_handlers() {}
  void on_wait() override;

 private:
  std::optional<nb::python_error>& raised_;
  Deadline next_check_{};
};

// Runs a connect or `Work::wait` without the GIL. A signal handler's exception ends it.
void wait_interruptibly(const std::function<void()>& wait);

// Runs `function` with the GIL, on any thread. Does nothing once the interpreter is exiting.
void with_gil(const std::function<void()>& function);

// From here on, objects leak what they own: calls may still be using it.
void begin_exit();
bool is_exiting();

void note_main_thread();

}  // namespace tutti::python
