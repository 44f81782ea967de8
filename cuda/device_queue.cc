#include "cuda/device_queue.h"

#include <bit>

#include "collective/health/diagnosis.h"
#include "collective/poll.h"

namespace tutti::cuda {

DeviceQueue::DeviceQueue(HostComm& host_comm, int device)
    : Completion(host_comm.health(), host_comm.callback_thread()),
      local_ranks_(host_comm.hosts().local_ranks(host_comm.rank())),
      log_(host_comm.log()) {
  watch(device);
  write(status_->is_watched, 1);
  registration_.emplace(health(), static_cast<WatchedWait&>(*this));
}

StreamInfo DeviceQueue::validate(int device, StreamView stream) {
  cudaStream_t handle = stream.is_set() ? stream.get() : streams_[device].get();
  auto capture = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  if (stream.is_set()) TUTTI_CHECK(cudaStreamGetCaptureInfo(handle, &capture, &id));
  if (capture != cudaStreamCaptureStatusNone)
    return {.device = device, .stream = stream, .capture_id = id};
  TUTTI_CHECK(cudaStreamGetId(handle, &id));
  if (known_stream_ != std::pair(id, device)) {
    if (const int owner = device_of_stream(handle); owner != device)
      throw_invalid("stream belongs to GPU {}, but the buffer is on GPU {}", owner, device);
    known_stream_ = {id, device};
    watch(device);
  }
  return {.device = device, .stream = stream, .stream_id = id};
}

void DeviceQueue::watch(int device) {
  cudaStream_t stream = streams_[device].get();
  const std::lock_guard lock(watched_mutex_);
  watched_[device] = stream;
}

const Event& DeviceQueue::event(int device) {
  return events_.try_emplace(device, device).first->second;
}

void DeviceQueue::order(DeviceStream leader, DeviceStream follower) {
  if (leader == follower) return;
  const DeviceScope leading(leader.device);
  event(leader.device).record(leader.stream);
  const DeviceScope following(follower.device);
  wait(follower.stream, event(leader.device));
}

milliseconds DeviceQueue::note_message_timeout(const StreamInfo& where, milliseconds timeout) {
  if (read(status_->done) < last_message_) timeout = std::max(timeout, message_timeout_.load());
  last_message_ = where.is_captured() ? last_completion_id_.load() : last_completion_id_ + 1;
  return message_timeout_ = timeout;
}

cudaStream_t DeviceQueue::resolve(int device, StreamView stream) {
  if (stream.is_set()) return stream.get();
  order({device, cudaStreamLegacy}, {device, streams_[device].get()});
  return streams_[device].get();
}

StreamOp DeviceQueue::open(const StreamInfo& where) {
  if (where.is_captured()) {
    if (last_capture_ == where.capture_id) wait(where.stream, captured_.at(captured_device_));
    return {where.stream.get(), status_.get(), 0, true};
  }
  if (last_completion_id_ >= Progress::kMaxQueued)
    await_unless_failed(last_completion_id_ + 1 - Progress::kMaxQueued);
  health().check();
  const StreamOp stream_op{resolve(where.device, where.stream), status_.get(),
                           last_completion_id_ + 1};
  if (last_stream_ != where.stream_id && read(status_->done) < last_completion_id_)
    StreamMemOps().wait(status_->done, last_completion_id_).queue(stream_op.stream);
  last_stream_ = where.stream_id;
  return stream_op;
}

Work DeviceQueue::close(const StreamInfo& where, const StreamOp& stream_op, bool blocks) {
  if (where.is_captured()) {
    if (last_capture_ != where.capture_id) captured_.clear();
    captured_.try_emplace(where.device, where.device).first->second.record(stream_op.stream);
    captured_device_ = where.device;
    last_capture_ = where.capture_id;
    may_replay_ = true;
    return {};
  }
  // To throw without waiting would hand the buffers back too soon, so the Work has any failure.
  last_completion_id_.store(stream_op.completion_id, std::memory_order_relaxed);
  Work result = work(stream_op.completion_id);
  if (blocks) result.wait();
  return result;
}

// Queueing has thrown with part of the call on the stream. This rank is then out of step with the
// others, so the communicator fails. The error reaches the program only once the GPU has passed
// that part, and let go of the buffers.
void DeviceQueue::abandon(const StreamOp& stream_op) {
  const Error error = current_error();
  const bool lacks_memory = error.code() == ErrorCode::invalid_argument;
  health().fail(lacks_memory ? Error(ErrorCode::cuda, message_of(error)) : error);
  stream_op.signal_completion();
  if (!stream_op.is_captured) await(last_completion_id_ = stream_op.completion_id);
}

void DeviceQueue::note_time_sliced(int device) {
  const std::lock_guard lock(time_sliced_mutex_);
  time_sliced_device_ = device;
}

// A wait on memory gives up the process's time slice, and a wait for an event does not.
void DeviceQueue::block_stream(uint64_t completion_id, StreamView stream) {
  const std::lock_guard lock(time_sliced_mutex_);
  if (!time_sliced_device_ || reached(completion_id)) return;
  const DeviceScope scope(*time_sliced_device_);
  StreamMemOps().wait(status_->done, completion_id).queue(stream.get());
}

// After a fault in any kernel on one of this rank's GPUs, no completion ID may ever be written.
bool DeviceQueue::find_fault() try {
  const RelaxedCapture relaxed;
  const std::lock_guard lock(watched_mutex_);
  for (const auto& entry : watched_) {
    const int device = entry.first;
    const DeviceScope scope(device);
    const cudaError_t status = cudaStreamQuery(entry.second);
    if (status != cudaErrorNotReady)
      TUTTI_CHECK_WITH(status, fmt::format("GPU {} has faulted", device));
  }
  return false;
} catch (const Error& error) {
  health().fail(error);
  return is_lost_ = true;
}

void DeviceQueue::sleep_on(uint64_t /*completion_id*/, microseconds time) {
  sleep_between_polls(time / 4);
  if (time >= 10ms) find_fault();
}

void DeviceQueue::await_unless_failed(uint64_t completion_id) {
  for (Backoff backoff(health().oversubscribed());
       read(status_->done) < completion_id && !health().failed();) {
    const microseconds time = backoff.next();
    if (time == 0us) continue;
    WaitHook::run();
    sleep_on(completion_id, time);
  }
}

bool DeviceQueue::drain() {
  const uint64_t last = last_completion_id_;
  await_unless_failed(last);
  for (RunningClock clock; !reached(last) && !has_overrun_; std::this_thread::sleep_for(200us)) {
    if (clock.elapsed() > health().grace()) has_overrun_ = true;
  }
  return read(status_->done) >= last;
}

bool DeviceQueue::finish() {
  const bool is_drained = drain();
  write(status_->is_watched, 0);
  return is_drained;
}

// The warning is all that tells a program that only replays graphs.
void DeviceQueue::unblock() {
  if (may_replay_.exchange(false) && !health().is_closing()) {
    log_(LogLevel::warn,
         "a communicator with calls in CUDA graphs has failed, and their replays give no results "
         "any more: {}",
         message_of(health().error()));
  }
  write(status_->abort, 1);
}

void DeviceQueue::retire() {
  registration_.reset();
  const std::lock_guard lock(time_sliced_mutex_);
  time_sliced_device_.reset();
  status_.unpin();
}

std::optional<Stall> DeviceQueue::stall() {
  const uint64_t expired = read(status_->expired);
  const uint64_t word = expired != 0 ? expired : read(status_->stall);
  if (word == 0) return std::nullopt;
  const auto stall = std::bit_cast<StallWord>(word);
  return Stall{stall.sequence, stall.step, local_ranks_.at(stall.peer), stall.mismatched != 0,
               expired != 0          ? 1ms
               : stall.sequence == 0 ? message_timeout_.load()
                                     : 0ms};
}

std::optional<Error> DeviceQueue::pending_error() {
  const uint64_t expired = read(status_->expired);
  if (expired == 0) return std::nullopt;
  const auto stall = std::bit_cast<StallWord>(expired);
  return unexplained_timeout(stall.sequence, local_ranks_.at(stall.peer));
}

}  // namespace tutti::cuda
