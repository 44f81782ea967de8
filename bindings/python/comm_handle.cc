#include "bindings/python/comm_handle.h"

#include <set>

#include "bindings/python/errors.h"

namespace tutti::python {
namespace {

// How many unfinished calls each new call looks at, so that its cost does not grow with them.
constexpr size_t kPollsPerCall = 8;

std::set<CommHandle*>& live_handles() {
  static auto& handles = *new std::set<CommHandle*>;
  return handles;
}

void leak(const std::deque<std::shared_ptr<OpenCall>>& calls) {
  static auto& leaked = *new std::vector<std::shared_ptr<OpenCall>>;
  leaked.insert(leaked.end(), calls.begin(), calls.end());
}

}  // namespace

CommHandle::CommHandle(Communicator comm)
    : comm_(std::make_unique<Communicator>(std::move(comm))),
      rank_(comm_->rank()),
      size_(comm_->size()) {
  live_handles().insert(this);
}

nb::object CommHandle::make(Communicator comm) {
  return nb::cast(new CommHandle(std::move(comm)), nb::rv_policy::take_ownership);
}

CommHandle::~CommHandle() {
  live_handles().erase(this);
  if (!is_exiting()) close_without_raising();
  // What is left is never freed: the process is ending, and the library stops its calls in exit().
  // Or a stream never passed a failed call, and may yet touch the arrays.
  leak(open_calls_);
  std::ignore = comm_.release();
}

Communicator& CommHandle::get() {
  if (is_closed_) throw_invalid("the communicator is closed");
  return *comm_;
}

CommHandle::Use::Use(CommHandle& owner) : owner_(owner) {
  owner.get();
  ++owner.users_;
}

void CommHandle::refuse_in_signal_handler() const {
  if (handler_thread_ && handler_thread_ == PyThread_get_thread_ident()) {
    throw_invalid(
        "a signal handler cannot call the communicator whose call it has interrupted; set a flag, "
        "or raise");
  }
}

void CommHandle::AbortOnInterrupt::on_wait() {
  Interruptible::on_wait();
  if (owner_.wants_abort_) interrupt();
}

// The library numbers each call that it refuses itself, such as this one.
void CommHandle::number_refused_call() try {
  run([](Communicator& comm) { return comm.barrier({.timeout = -1ms}); });
} catch (const Error& error) {
  if (error.code() != ErrorCode::invalid_argument) throw;
}

nb::object CommHandle::add_open_call(Work work, Operands operands, bool only_receives) {
  auto call = std::make_shared<OpenCall>(std::move(work), std::move(operands), only_receives);
  open_calls_.push_back(call);
  return nb::cast(WorkHandle{nb::find(this), std::move(call)});
}

// Dropping arrays may run Python code that comes back here, so no iterator is held.
void CommHandle::poll_open_calls() {
  for (size_t polls = 0; polls < std::min(kPollsPerCall, open_calls_.size());) {
    std::shared_ptr<OpenCall> call = std::move(open_calls_.front());
    open_calls_.pop_front();
    // To poll a message counts as waiting for its peer, so leave that to whoever has the Work.
    if (call.use_count() == 1) call->poll();
    if (call->is_over()) continue;
    open_calls_.push_back(std::move(call));
    ++polls;
  }
}

nb::object CommHandle::add_registration(std::shared_ptr<Registration> registration) {
  std::erase_if(registrations_, [](const auto& old) { return old.expired(); });
  registrations_.push_back(registration);
  return nb::cast(MemoryHandle{std::move(registration)});
}

void CommHandle::keep_registrations(Operands& operands) {
  for (const auto& weak : registrations_) {
    if (const auto registration = weak.lock()) operands.keep_if_used(registration);
  }
}

void CommHandle::check() {
  const Use use(*this);
  const WithoutGil scope;  // An error first waits for the other ranks to be told.
  comm_->check();
}

void CommHandle::abort() {
  if (is_destroying_)
    wants_abort_ = true;
  else if (comm_)
    comm_->abort();
}

bool CommHandle::has_unfinished_calls() {
  const auto calls = open_calls_;
  return users_ > 0 ||
         std::any_of(calls.begin(), calls.end(), [](const auto& call) { return !call->poll(); });
}

void CommHandle::close() {
  is_closed_ = true;
  if (!comm_ || users_ > 0 || is_destroying_) return;
  is_destroying_ = true;
  std::optional<nb::python_error> raised;
  {
    const AbortOnInterrupt scope(raised, *this);
    delete comm_.get();  // Not `reset`: an interrupt needs the pointer until this returns.
  }
  std::ignore = comm_.release();
  is_destroying_ = false;
  for (const auto& call : std::exchange(open_calls_, {})) {
    if (!call->poll()) open_calls_.push_back(call);
  }
  if (raised) throw nb::python_error(std::move(*raised));
}

void CommHandle::close_without_raising() noexcept {
  const nb::error_scope pending_exception;
  try {
    close();
  } catch (nb::python_error& raised) {
    if (raised.matches(PyExc_KeyboardInterrupt))
      PyErr_SetInterrupt();  // Python raises it again at the next line.
    else
      raised.discard_as_unraisable("closing a tutti.Communicator");
  }
}

void CommHandle::finish_all() {
  std::vector<nb::object> objects;
  for (CommHandle* handle : live_handles()) objects.push_back(nb::find(handle));
  for (const nb::object& object : objects) {
    auto& handle = nb::cast<CommHandle&>(object);
    const auto calls = handle.open_calls_;
    if (std::any_of(calls.begin(), calls.end(), [](auto& call) { return call->holds_up_exit(); }))
      handle.close();
  }
}

}  // namespace tutti::python
