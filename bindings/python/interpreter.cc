#include "bindings/python/interpreter.h"

#include <atomic>
#include <thread>

#include "core/error.h"
#include "core/threads.h"

namespace tutti::python {
namespace {

// Taking the GIL from a busy thread costs 5 ms, which must stay a small part of a wait.
constexpr auto kSignalPeriod = 50ms;

unsigned long main_thread = 0;
std::atomic<bool> exiting{false};  // Publishes nothing.
std::atomic<int> awaiting_the_gil{
    0};  // The library's threads that are between that flag and the GIL.

// Only there does Python run signal handlers. In a forked child it is the thread that forked.
bool is_main_thread() {
  return PyThread_get_thread_ident() == main_thread || thread_id() == getpid();
}

class ThrowOnInterrupt final : public Interruptible {
 public:
  explicit ThrowOnInterrupt(std::optional<nb::python_error>& raised) : Interruptible(raised) {}

 private:
  void interrupt() override { fail(ErrorCode::aborted, "the wait was interrupted"); }
};

}  // namespace

nb::object find_attribute(nb::handle object, const char* name) {
  PyObject* found = guarded([&] { return PyObject_GetAttrString(object.ptr(), name); });
  if (found != nullptr) return nb::steal(found);
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) throw nb::python_error();
  PyErr_Clear();
  return {};
}

bool has_type_named(nb::handle object, std::string_view prefix) {
  for (PyTypeObject* type = Py_TYPE(object.ptr()); type != nullptr; type = type->tp_base) {
    if (std::string_view(type->tp_name).starts_with(prefix)) return true;
  }
  return false;
}

void Interruptible::on_wait() {
  const Deadline now = Clock::now();
  if (next_check_ == Deadline())
    next_check_ = is_main_thread() ? now + kSignalPeriod : Deadline::max();
  if (!raised_ && now >= next_check_) {
    acquire();
    before_handlers();
    if (PyErr_CheckSignals() != 0) raised_.emplace();
    after_handlers();
    PyEval_SaveThread();
    next_check_ = Clock::now() + kSignalPeriod;
  }
  if (raised_) interrupt();
}

void wait_interruptibly(const std::function<void()>& wait) {
  std::optional<nb::python_error> raised;
  try {
    const ThrowOnInterrupt scope(raised);
    wait();
  } catch (const Error&) {
    if (!raised) throw;
  }
  if (raised) throw nb::python_error(std::move(*raised));
}

void with_gil(const std::function<void()>& function) {
  ++awaiting_the_gil;
  if (exiting) {
    --awaiting_the_gil;
    return;
  }
  const PyGILState_STATE state = guarded(PyGILState_Ensure);
  --awaiting_the_gil;
  function();
  guarded([&] { PyGILState_Release(state); });
}

void begin_exit() {
  exiting = true;
  // A thread that came for the GIL after the interpreter was gone would crash. The wait is bounded
  // for a forked child, which has the count but not the threads.
  const WithoutGil scope;
  for (const Countdown countdown(1s); awaiting_the_gil > 0 && !countdown.is_over();)
    std::this_thread::sleep_for(100us);
}

bool is_exiting() { return exiting; }

void note_main_thread() {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
}

}  // namespace tutti::python
