#include "request.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/engine.h>

namespace tutti::pytorch {
namespace {

using Kind = CommHandle::Kind;

// Later releases of torch call it TIMING, which 2.11 lacks.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
constexpr c10::EventFlag kTimedEvent = c10::EventFlag::BACKEND_DEFAULT;
#pragma GCC diagnostic pop

Kind kind_of(Order order) {
  return order == Order::device ? Kind::device_collective : Kind::message;
}

// Call before the current stream waits for an event recorded after `work`. Where processes share a
// GPU, the event wait alone would hold the GPU for a whole time slice and starve the other ranks.
void block_stream(CommHandle& handle, const tutti::Work& work, c10::Device device) try {
  work.block_stream(static_cast<CUstream_st*>(current_stream(device).native_handle()));
} catch (const Error& error) {
  handle.report(error);
}

std::optional<Error> as_tutti_error(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const Error& error) {
    return error;
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
  return std::nullopt;
}

c10::IValue result_of(const std::exception_ptr& failure) {
  using c10d::WorkResult;
  if (!failure) return static_cast<int>(WorkResult::SUCCESS);
  const std::optional<Error> error = as_tutti_error(failure);
  const bool is_timeout = error && error->code() == ErrorCode::timeout;
  return static_cast<int>(is_timeout ? WorkResult::TIMEOUT : WorkResult::COMM_ERROR);
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

Request::Request(std::shared_ptr<CommHandle> handle, int rank, Description description)
    : c10d::Work(rank, description.type, description.title, description.inputs),
      handle_(std::move(handle)),
      device_(description.device),
      is_async_(description.async),
      is_timed_(description.is_timed),
      sequence_(description.sequence),
      outputs_(std::move(description.outputs)),
      operands_(device_),
      options_{.timeout = description.timeout},
      // A future synchronizes its consumers' streams only on the devices listed here.
      future_(c10::make_intrusive<c10::ivalue::Future>(
          c10::ListType::ofTensors(),
          device_.is_cpu() ? std::vector<c10::Device>() : std::vector{device_})),
      result_(c10::make_intrusive<c10::ivalue::Future>(c10::IntType::get())) {
  if (is_async_ && !device_.is_cpu()) callers_stream_ = current_stream(device_);
}

Request::~Request() {
  if (!refusal_.empty() && !is_observed_) {
    TORCH_WARN("Nobody waited for a call that was refused. ", refusal_);
  }
  if (!begun_ && !queued_) return;
  // This may be a thread that has never chosen a GPU. There torch 2.11, after destroying an event,
  // sets the current device back to 0, which makes a context on that GPU.
  const c10::DeviceGuard guard(device_);
  begun_.reset();
  queued_.reset();
}

void Request::start_collective() {
  const auto run = [this] {
    started_ = std::chrono::steady_clock::now();
    const auto comm = handle_->comm(Order::host);
    operands_.begin();
    for (const Step& step : steps_) step(*comm, options_);
  };
  handle_->submit(run, [held = self()](const auto& failure) { held->complete(failure); });
  if (!is_async_) wait(kNoTimeout);
}

void Request::start_message(bool is_sending, int peer) {
  source_ = peer_ = peer;
  options_.async = options_.defer_timeout = true;
  operands_.begin();
  start_watching(steps_.at(0)(*handle_->comm(Order::host), options_),
                 is_sending ? Kind::message : Kind::host_receive);
}

void Request::start_watching(tutti::Work work, Kind kind) {
  handle_->on_completion(works_.emplace_back(std::move(work)), kind,
                         [held = self()](const auto& failure) { held->complete(failure); });
}

void Request::start_joining(std::vector<Ptr> parts) {
  parts_ = std::move(parts);
  unfinished_parts_ = parts_.size();
  if (parts_.empty()) return complete(nullptr);
  for (const Ptr& part : parts_) {
    part->is_observed_ = true;
    part->result_->addCallback([held = self()](c10::ivalue::Future&) {
      if (--held->unfinished_parts_ > 0) return;
      const auto failed = std::find_if(held->parts_.begin(), held->parts_.end(),
                                       [](const Ptr& one) { return !one->isSuccess(); });
      held->complete(failed == held->parts_.end() ? nullptr : (*failed)->exception());
    });
  }
}

void Request::start_on_device(c10::Stream stream, Order order, bool may_block) {
  options_.stream = static_cast<CUstream_st*>(stream.native_handle());
  if (is_timed_) begun_.emplace(device_.type(), kTimedEvent).record(stream);
  operands_.begin();
  const auto run = [&] {
    const c10::StreamGuard guard(stream);
    const auto comm = handle_->comm(order);
    for (const Step& step : steps_) works_.push_back(step(*comm, options_));
  };
  try {
    may_block ? handle_->run_interruptibly(run) : run();
  } catch (...) {
    for (const tutti::Work& work : works_)
      handle_->on_completion(work, kind_of(order), [held = self()](const auto&) {});
    throw;
  }
  operands_.finish(is_async_ ? std::optional(stream) : std::nullopt);
  queued_.emplace(device_.type(), is_timed_ ? kTimedEvent : c10::EventFlag::PYTORCH_DEFAULT)
      .record(stream);
  future_->markCompleted(future_value_.empty() ? outputs_ : future_value_);
  finish();
  hold_until_done(order);
  // At the end of the backward pass, DDP waits for the futures' events in an autograd callback,
  // without calling `wait`. This callback is queued earlier, so `block_stream` still comes first.
  if (is_async_ && torch::autograd::get_current_graph_task_id() >= 0) {
    torch::autograd::Engine::get_default_engine().queue_callback(
        [handle = handle_, work = last(), device = device_] {
          block_stream(*handle, work, device);
        });
  }
}

void Request::hold_until_done(Order order) {
  if (works_.empty()) works_.emplace_back();
  // On the caller's stream, stream order protects the tensors, as for any kernel. On the side
  // stream, they must be kept alive until the call has finished or the caller's stream waits for
  // it.
  const auto held = is_async_ ? std::make_shared<Hold>(self()) : nullptr;
  hold_ = held;
  const auto unfinished = std::make_shared<std::atomic<size_t>>(works_.size());
  for (const tutti::Work& work : works_) {
    handle_->on_completion(
        work, kind_of(order),
        [handle = handle_, result = result_, held, unfinished,
         order](const std::exception_ptr& failure) {
          // A message that nobody answers ends in an error when its group closes.
          if (failure && !(order == Order::device_messages && handle->is_closing()))
            handle->report_async(failure);
          if (--*unfinished == 0) result->markCompleted(result_of(failure));
        });
  }
}

// Ends a host call. For a message, both a waiting thread and tutti's callback thread may get here.
void Request::complete(const std::exception_ptr& cause) {
  if (is_completing_.exchange(true)) return;
  std::exception_ptr failure = handle_->translate(cause);
  try {
    if (!failure) operands_.finish();
  } catch (...) {
    failure = std::current_exception();
  }
  if (const auto error = as_tutti_error(cause); error && is_refusal(*error))
    refusal_ = error->what();
  ended_ = std::chrono::steady_clock::now();
  finish(failure);
  result_->markCompleted(result_of(cause ? cause : failure));
  if (failure)
    future_->setError(failure);
  else
    future_->markCompleted(outputs_);
}

// A host message has no deadline until the program waits for it with none of its own.
void Request::watch_messages(bool with_deadline) {
  for (const Ptr& part : parts_) part->watch_messages(with_deadline);
  if (!options_.defer_timeout || has_deadline_ || is_completing_) return;
  if (with_deadline) has_deadline_ = true;
  works_[0].set_timeout(with_deadline && options_.timeout > 0ms ? options_.timeout
                                                                : milliseconds::max());
}

bool Request::test() const {
  return std::all_of(works_.begin(), works_.end(), std::mem_fn(&tutti::Work::test));
}

// Whether a host call has ended. It ends a message here rather than wait for the callback thread.
bool Request::advance() {
  for (const Ptr& part : parts_) part->advance();
  try {
    if (!works_.empty() && !is_completing_ && test()) complete(nullptr);
  } catch (const Error&) {
    complete(std::current_exception());
  }
  // The future comes last, after callbacks that may themselves wait for this call.
  return future_->completed() || (result_->completed() && CommHandle::is_in_callback());
}

void Request::throw_not_done(milliseconds timeout) const {
  const std::string message = c10::str("the call is not done after ", timeout.count(), " ms");
  if (peer_ == any_source) throw Error(ErrorCode::timeout, message);
  throw Error(ErrorCode::timeout, c10::str(message, "; it waits for rank ", peer_), {peer_},
              {handle_->job_ranks()[peer_]});
}

bool Request::isCompleted() {
  if (device_.is_cpu()) {
    watch_messages(false);
    return advance();
  }
  try {
    return test() && queued_->query();
  } catch (const Error&) {
    return true;
  }
}

std::exception_ptr Request::exception() const {
  if (device_.is_cpu()) return c10d::Work::exception();
  try {
    test();
    return nullptr;
  } catch (const Error&) {
    return handle_->translate(std::current_exception());
  }
}

int Request::sourceRank() const {
  if (source_ != any_source) return source_;
  TORCH_CHECK(options_.defer_timeout, "tutti: only a receive has a source");
  try {
    const_cast<Request*>(this)->wait(kNoTimeout);
    return works_[0].source();
  } catch (const Error& error) {
    handle_->report(error);
  }
}

bool Request::wait(milliseconds timeout) try {
  is_observed_ = true;
  if (device_.is_cpu()) {
    watch_messages(timeout <= 0ms);
    // A callback that waits for a later collective must run the queue itself.
    const bool runs_queue = !options_.defer_timeout && handle_->queue().is_current_thread();
    const auto is_done = [&] {
      if (runs_queue && !advance()) handle_->queue().run_next();
      return advance();
    };
    if (!handle_->poll(is_done, timeout)) throw_not_done(timeout);
    if (const std::exception_ptr failure = exception()) std::rethrow_exception(failure);
  } else if (timeout == kNoTimeout) {
    test();
  } else if (!handle_->poll([&] { return test(); }, timeout)) {
    throw_not_done(timeout);
  }
  synchronize();
  return true;
} catch (const Error& error) {
  handle_->report(error);
}

void Request::synchronize() {
  if (queued_) {
    block_stream(*handle_, last(), device_);
    queued_->block(current_stream(device_));
    // torch.compile's CUDA graphs insist that tensors are freed once they have been waited for.
    if (const auto hold = hold_.lock(); hold && current_stream(device_) == callers_stream_)
      hold->withLock([](Ptr& request) { request.reset(); });
  }
  c10d::Work::synchronize();
}

// Nothing tells when the program waits for a future, so asking for it counts as waiting.
Request::Future Request::getFuture() {
  is_observed_ = true;
  watch_messages(true);
  return future_;
}

float Request::getDuration() const {
  TORCH_CHECK(result_->completed(), "tutti: the call is not done, and so has no duration yet");
  if (device_.is_cpu()) return std::chrono::duration<float, std::milli>(ended_ - started_).count();
  TORCH_CHECK(is_timed_, "tutti: to time a CUDA call, first call _enable_collectives_timing()");
  const c10::DeviceGuard guard(device_);
  queued_->synchronize();
  return static_cast<float>(begun_->elapsedTime(*queued_));
}

}  // namespace tutti::pytorch
