#include "cuda/device_queue.h"

#include <bit>

#include "collective/health/diagnosis.h"

namespace tutti::cuda {

Lane::Lane(Group& group, int device)
    : Timeline(group.health(), group.notifier()),
      device_(device),
      neighbours_(group.hosts().around(group.rank())),
      log_(group.log()),
      first_stream_(streams_[device].get()) {
  write(status_->is_watched, 1);
  attachment_.emplace(health(), static_cast<Probe&>(*this));
}

bool Lane::vet(int device, StreamView stream) {
  vetted_capture_ = 0;
  cudaStream_t handle = stream.is_set() ? stream.get() : streams_[device].get();
  auto capture = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  if (stream.is_set()) TUTTI_CHECK(cudaStreamGetCaptureInfo(handle, &capture, &id));
  if (capture != cudaStreamCaptureStatusNone) {
    vetted_capture_ = id;
    return true;
  }
  TUTTI_CHECK(cudaStreamGetId(handle, &id));
  if (id == vetted_stream_ && device == vetted_device_) return false;
  int owner = 0;
  TUTTI_CHECK(cudaStreamGetDevice(handle, &owner));
  if (owner != device)
    refuse("stream belongs to GPU {}, but the buffer is on GPU {}", owner, device);
  vetted_stream_ = id;
  vetted_device_ = device;
  return false;
}

const Event& Lane::event(int device) { return events_.try_emplace(device, device).first->second; }

void Lane::order(DeviceStream leader, DeviceStream follower) {
  if (leader == follower) return;
  const DeviceScope leading(leader.device);
  event(leader.device).record(leader.stream);
  const DeviceScope following(follower.device);
  wait(follower.stream, event(leader.device));
}

milliseconds Lane::note_message_timeout(milliseconds timeout) {
  if (read(status_->done) < last_message_) timeout = std::max(timeout, message_timeout_.load());
  last_message_ = is_capturing() ? tickets_.load() : tickets_ + 1;
  return message_timeout_ = timeout;
}

cudaStream_t Lane::resolve(int device, StreamView stream) {
  if (stream.is_set()) return stream.get();
  order({device, cudaStreamLegacy}, {device, streams_[device].get()});
  return streams_[device].get();
}

Slot Lane::open(int device, StreamView stream) {
  if (vetted_capture_ != 0) {
    if (last_capture_ == vetted_capture_) wait(stream, *captured_);
    return {stream.get(), status_.get(), 0};
  }
  if (tickets_ >= Progress::kMostQueued) await_unless_failed(tickets_ + 1 - Progress::kMostQueued);
  health().check();
  const Slot slot{resolve(device, stream), status_.get(), tickets_ + 1};
  if (last_stream_ != vetted_stream_ && read(status_->done) < tickets_)
    Signals().wait(status_->done, tickets_).queue(slot.stream);
  last_stream_ = vetted_stream_;
  return slot;
}

Work Lane::close(int device, const Slot& slot, bool blocks) {
  if (slot.ticket == 0) {
    if (last_capture_ != vetted_capture_) captured_.emplace(device);
    captured_->record(slot.stream);
    last_capture_ = vetted_capture_;
    may_replay_ = true;
    return {};
  }
  // To throw without waiting would hand the buffers back too soon, so the Work has any failure.
  tickets_.store(slot.ticket, std::memory_order_relaxed);
  Work result = work(slot.ticket);
  if (blocks) result.wait();
  return result;
}

// Part of the call is queued, so the others are out of step, whatever the cause. It may throw only
// when that part has passed.
void Lane::abandon(const Slot& slot) {
  const Error error = current_error();
  const bool lacks_memory = error.code() == ErrorCode::invalid_argument;
  health().fail(lacks_memory ? Error(ErrorCode::cuda, message_of(error)) : error);
  slot.finish();
  if (slot.ticket != 0) await(tickets_ = slot.ticket);
}

void Lane::note_shared(int device) {
  const std::lock_guard lock(shared_mutex_);
  shared_device_ = device;
}

// A wait on memory ends the process's turn, and a wait for an event does not.
void Lane::give_way(uint64_t ticket, StreamView stream) {
  const std::lock_guard lock(shared_mutex_);
  if (!shared_device_ || reached(ticket)) return;
  const DeviceScope scope(*shared_device_);
  Signals().wait(status_->done, ticket).queue(stream.get());
}

// After a fault in any kernel of the process, no ticket will ever be written.
bool Lane::find_fault() try {
  const DeviceScope scope(device_);
  const RelaxedCapture relaxed;
  const cudaError_t status = cudaStreamQuery(first_stream_);
  if (status != cudaErrorNotReady) TUTTI_CHECK_WITH(status, "the GPU has faulted");
  return false;
} catch (const Error& error) {
  health().fail(error);
  return is_lost_ = true;
}

void Lane::nap(uint64_t /*ticket*/, microseconds time) {
  std::this_thread::sleep_for(std::min(time / 4, 1000us));
  if (time >= 10ms) find_fault();
}

void Lane::await_unless_failed(uint64_t ticket) {
  for (Backoff backoff(health().crowded()); read(status_->done) < ticket && !health().failed();) {
    if (const microseconds time = backoff.next(); time > 0us) nap(ticket, time);
  }
}

bool Lane::drain() {
  const uint64_t last = tickets_;
  await_unless_failed(last);
  for (RunningClock clock; !reached(last) && !has_overrun_; std::this_thread::sleep_for(200us)) {
    if (clock.look() > health().grace()) has_overrun_ = true;
  }
  return read(status_->done) >= last;
}

bool Lane::finish() {
  const bool is_drained = drain();
  write(status_->is_watched, 0);
  return is_drained;
}

// Nothing else tells a program that only replays graphs.
void Lane::release() {
  if (may_replay_.exchange(false) && !health().is_closing()) {
    log_(LogLevel::warn,
         "a communicator with calls in CUDA graphs has failed, and their replays give no results "
         "any more: {}",
         message_of(health().error()));
  }
  write(status_->abort, 1);
}

void Lane::retire() {
  attachment_.reset();
  const std::lock_guard lock(shared_mutex_);
  shared_device_.reset();
  status_.unpin();
}

std::optional<Stall> Lane::stall() {
  const uint64_t expired = read(status_->expired);
  const uint64_t word = expired != 0 ? expired : read(status_->stall);
  if (word == 0) return std::nullopt;
  const auto stall = std::bit_cast<StallWord>(word);
  return Stall{stall.sequence, stall.step, neighbours_.at(stall.peer), stall.disputed != 0,
               expired != 0          ? 1ms
               : stall.sequence == 0 ? message_timeout_.load()
                                     : 0ms};
}

std::optional<Error> Lane::doubt() {
  const uint64_t expired = read(status_->expired);
  if (expired == 0) return std::nullopt;
  const auto stall = std::bit_cast<StallWord>(expired);
  return unexplained_timeout(stall.sequence, neighbours_.at(stall.peer));
}

}  // namespace tutti::cuda
