#include "request.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>

namespace tutti::pytorch {
namespace {

thread_local bool in_callback = false;

// Call before the current stream waits for an event recorded after `work`. Where processes share a
// GPU, the event wait alone would hold the GPU for a whole time slice and starve the other ranks.
void block_stream(CommHandle& handle, const tutti::Work& work, c10::Device device) try {
  work.block_stream(static_cast<CUstream_st*>(current_stream(device).native_handle()));
} catch (const Error& error) {
  handle.report(error);
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

Request::Request(std::shared_ptr<CommHandle> handle, int rank, c10d::OpType type, const char* title,
                 c10::Device device, Tensors outputs)
    : c10d::Work(rank, type, title),
      handle_(std::move(handle)),
      device_(device),
      outputs_(std::move(outputs)),
      operands_(device),
      // A future synchronizes its consumers' streams only on the devices listed here.
      future_(c10::make_intrusive<c10::ivalue::Future>(
          c10::ListType::ofTensors(),
          device.is_cpu() ? std::vector<c10::Device>() : std::vector{device})) {}

bool Request::is_in_callback() { return in_callback; }

void Request::include(const c10::intrusive_ptr<Request>& other) {
  if (!other->device_.is_cpu()) return other->synchronize();
  works_.insert(works_.end(), other->works_.begin(), other->works_.end());
  included_.push_back(other);
}

void Request::start_on_host(bool wait_here) {
  if (wait_here || works_.empty()) {
    try {
      return await({});
    } catch (...) {
      abandon();
      throw;
    }
  }
  unfinished_ = works_.size();
  const auto self = c10::intrusive_ptr<Request>::reclaim_copy(this);
  for (const tutti::Work& work : works_) {
    handle_->on_completion(work, [self](const Error* error) {
      if (--self->unfinished_ == 0 || error != nullptr) self->resolve(error);
    });
  }
}

void Request::abandon() {
  for (const tutti::Work& work : works_)
    handle_->on_completion(
        work, [held = c10::intrusive_ptr<Request>::reclaim_copy(this)](const Error*) {});
}

void Request::start_on_device(c10::Stream stream, bool hold_tensors) {
  operands_.finish(hold_tensors ? std::optional(stream) : std::nullopt);
  queued_.emplace(device_.type()).record(stream);
  future_->markCompleted(outputs_);
  finish();
  // On the caller's stream, stream order protects the tensors, as for any kernel. On the side
  // stream, they must be kept alive until the call has finished.
  const auto held = hold_tensors ? c10::intrusive_ptr<Request>::reclaim_copy(this) : nullptr;
  for (const tutti::Work& work : works_) {
    handle_->on_completion(work, [handle = handle_, held](const Error* error) {
      if (error != nullptr) handle->report_async(*error);
    });
  }
  // At the end of the backward pass, DDP waits for the futures' events in an autograd callback,
  // without calling `wait`. This callback is queued earlier, so `block_stream` still comes first.
  if (held && torch::autograd::get_current_graph_task_id() >= 0) {
    torch::autograd::Engine::get_default_engine().queue_callback(
        [handle = handle_, work = last(), device = device_] {
          block_stream(*handle, work, device);
        });
  }
}

// Completes a host call and its future. A waiting thread and tutti's callback thread may both get
// here; only the first does the work.
void Request::resolve(const Error* error) {
  bool is_first = false;
  std::exception_ptr failure;
  std::call_once(resolved_, [&] {
    is_first = true;
    try {
      if (error != nullptr) handle_->report(*error);
      for (const auto& other : included_) other->resolve(nullptr);
      operands_.finish();
    } catch (...) {
      failure = std::current_exception();
    }
    finish(failure);
  });
  if (!is_first) return;
  const bool outer = std::exchange(in_callback, true);
  if (failure)
    future_->setError(failure);
  else
    future_->markCompleted(outputs_);
  in_callback = outer;
}

bool Request::test() const {
  return std::all_of(works_.begin(), works_.end(), std::mem_fn(&tutti::Work::test));
}

void Request::await(std::chrono::milliseconds timeout) {
  try {
    if (!handle_->poll([&] { return test(); }, timeout))
      throw_backend_error(c10::str("tutti: the call is not done after ", timeout.count(), " ms"));
    if (device_.is_cpu()) resolve(nullptr);
  } catch (const Error& error) {
    if (device_.is_cpu()) resolve(&error);
    handle_->report(error);
  }
  if (const std::exception_ptr failure = exception()) std::rethrow_exception(failure);
}

bool Request::isCompleted() {
  if (device_.is_cpu()) return c10d::Work::isCompleted();
  try {
    return test() && queued_->query();
  } catch (const Error&) {
    return true;
  }
}

int Request::sourceRank() const { return source_ != any_source ? source_ : works_.at(0).source(); }

bool Request::wait(std::chrono::milliseconds timeout) {
  try {
    if (device_.is_cpu() && c10d::Work::isCompleted()) return c10d::Work::wait(kNoTimeout);
    if (device_.is_cpu() || timeout != kNoTimeout)
      await(timeout);
    else
      test();
  } catch (const Error& error) {
    handle_->report(error);
  }
  synchronize();
  return true;
}

void Request::synchronize() {
  if (queued_) {
    block_stream(*handle_, last(), device_);
    queued_->block(current_stream(device_));
  }
  c10d::Work::synchronize();
}

}  // namespace tutti::pytorch
