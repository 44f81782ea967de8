#include "bindings/python/work.h"

#include "bindings/python/arguments.h"
#include "bindings/python/errors.h"

namespace tutti::python {
namespace {

// Runs `query`, which tells whether the call is done. The library throws only once it is.
template <class Query>
bool settle(OpenCall& call, Query query) {
  try {
    if (!query(call.work())) return false;
  } catch (const Error&) {
    call.mark_done();
    throw;
  }
  call.mark_done();
  return true;
}

void wait_for(const WorkHandle& self) {
  if (!self.call) return;
  settle(*self.call, [](const Work& work) {
    wait_interruptibly([&] { work.wait(); });
    return true;
  });
}

bool test(const WorkHandle& self) {
  return !self.call || settle(*self.call, [](const Work& work) {
    const WithoutGil scope;
    return work.test();
  });
}

int source(const WorkHandle& self) {
  wait_for(self);
  return self.call ? self.call->work().source() : self.source;
}

void run_callback(nb::handle callback, const Error* error) {
  try {
    const nb::object argument = error != nullptr ? to_python(*error) : nb::none();
    call_python(callback, argument);
  } catch (nb::python_error& raised) {
    raised.restore();
    guarded([&] { PyErr_WriteUnraisable(callback.ptr()); });
  }
}

void then(const WorkHandle& self, nb::handle callback) {
  if (PyCallable_Check(callback.ptr()) == 0)
    throw_invalid("callback must be callable, not {}", class_name(callback));
  if (!self.call) return run_callback(callback, nullptr);

  // The library copies and destroys its function without the GIL, so that holds a raw pointer.
  struct Pending {
    std::shared_ptr<OpenCall> call;
    nb::handle callback;
  };
  auto* pending = new Pending{self.call, callback.inc_ref()};
  self.call->count_callbacks(1);
  const auto free = [pending] {
    pending->call->count_callbacks(-1);
    const nb::handle function = pending->callback;
    delete pending;
    guarded([&] { function.dec_ref(); });
  };
  try {
    self.call->work().then([pending, free](const Error* error) {
      with_gil([&] {
        pending->call->mark_done();
        run_callback(pending->callback, error);
        free();
      });
    });
  } catch (...) {
    free();
    throw;
  }
}

void block_stream(const WorkHandle& self, nb::handle stream) {
  const StreamView view = to_stream(stream, "stream");
  const WithoutGil scope;
  (self.call ? self.call->work() : Work()).block_stream(view);
}

}  // namespace

bool OpenCall::poll() {
  try {
    return is_done_ || settle(*this, [](const Work& work) { return work.test(); });
  } catch (const Error&) {
    return true;  // The communicator's next call reports it.
  }
}

void OpenCall::mark_done() {
  is_done_ = true;
  // Dropping them may run Python code, which must not find them half gone.
  const Operands dropped = std::exchange(operands_, {});
}

nb::object finished_work(int source) {
  static auto& works = *new std::vector<nb::handle>;
  const size_t index = source - any_source;
  if (index >= works.size()) works.resize(index + 1);
  if (!works[index]) works[index] = nb::cast(WorkHandle{{}, {}, source}).release();
  return nb::borrow(works[index]);
}

void define_work(nb::module_& module) {
  nb::class_<WorkHandle>(module, "Work", nb::is_final(), R"(A call that may still be running.

Dropping it cancels nothing, and the call's arrays stay alive. Any thread may use it.)")
      .def("wait", wait_for, R"(Blocks until the call is done, or raises the communicator's error.

Ctrl-C ends the wait but not the call.)")
      .def("test", test, "Whether the call is done. Once it is, raises the communicator's error.")
      .def("source", source,
           "Waits, and returns who sent to a `recv` into host memory. Otherwise `ANY_SOURCE`.")
      .def("then", then, nb::arg("callback").none(),
           nb::sig("def then(self, callback: collections.abc.Callable[[tutti._errors.Error | "
                   "None], object]) -> None"),
           R"(Runs `callback` once the call is done, with the error or None.

That is at once, or later on a thread that serves all callbacks of the communicator. An exception
in it goes to `sys.unraisablehook`.)")
      .def(
          "block_stream", block_stream, nb::arg("stream").none(),
          nb::sig("def block_stream(self, stream: tutti._types.Stream) -> None"),
          R"(When processes share a GPU, call this before `stream` waits for an event after the call.

The stream then waits without holding the GPU. This does not replace the wait for the event.)");
}

}  // namespace tutti::python
