#pragma once

// Calls that go on after they have returned.

#include <memory>

#include <tutti/work.h>

#include "bindings/python/operands.h"

namespace tutti::python {

// Its communicator keeps it until it is done, whatever becomes of the Python object. Every member
// needs the GIL.
class OpenCall {
 public:
  OpenCall(Work work, Operands operands, bool only_receives)
      : work_(std::move(work)), operands_(std::move(operands)), only_receives_(only_receives) {}

  const Work& work() const { return work_; }
  // Asks the library, and lets go of the arrays if it is done or has failed.
  bool poll();
  // Whether it is known to be done, and its callbacks have run.
  bool is_over() const { return is_done_ && callbacks_ == 0; }
  // Whether another rank or a callback depends on the process staying until it is over.
  bool holds_up_exit() { return poll() ? callbacks_ > 0 : !only_receives_; }
  void mark_done();
  void count_callbacks(int change) { callbacks_ += change; }

 private:
  Work work_;
  Operands operands_;
  bool only_receives_;
  bool is_done_ = false;
  int callbacks_ = 0;
};

// Python's Work.
struct WorkHandle {
  nb::object communicator;         // Dropping it would wait for the call.
  std::shared_ptr<OpenCall> call;  // Null for a call that was done when it returned.
  int source = any_source;         // Of such a call.
};

// The Work of a call that is done. These are shared, so that a blocking call makes no object.
nb::object finished_work(int source);

void define_work(nb::module_& module);

}  // namespace tutti::python
