#include "cuda/device_queue.h"

#include <bit>

#include "collective/health/diagnosis.h"
#include "collective/poll.h"
#include "collective/routes/dynamic_route.h"

namespace tutti::cuda {
namespace {

// The last of `earlier` that a call on `buffers` must wait for, or null.
template <class Earlier>
const Earlier* find_conflict(const std::vector<Earlier>& earlier,
                             std::span<const BufferUse> buffers) {
  const auto last = std::find_if(earlier.rbegin(), earlier.rend(), [&](const Earlier& one) {
    return std::any_of(buffers.begin(), buffers.end(),
                       [&](const BufferUse& use) { return use.conflicts_with(one.use); });
  });
  return last == earlier.rend() ? nullptr : &*last;
}

unsigned long long id_of(cudaStream_t stream) {
  unsigned long long id = 0;
  TUTTI_CHECK(cudaStreamGetId(stream, &id));
  return id;
}

CapturedCall describe_capture(const Submission& submission, const Recorder& recorder) {
  const Call& call = submission.call;
  if (!call.is_message())
    return {{1, recorder.latest_bytes()}, name(call.collective), describe(call)};
  ReplayCounts counts{submission.messages.size(), 0};
  for (const P2pOp& op : submission.messages) counts.bytes += op.bytes;
  return {counts, "exchange", fmt::format("{} messages, {} bytes", counts.calls, counts.bytes)};
}

}  // namespace

DeviceQueue::DeviceQueue(HostComm& host_comm, std::shared_ptr<QueueContext> context, size_t index)
    : Completion(host_comm.health(), host_comm.callback_thread()),
      host_comm_(host_comm),
      local_ranks_(host_comm.hosts().local_ranks(host_comm.rank())),
      context_(std::move(context)),
      status_(context_->status(index)) {
  write(status_.is_watched, 1);
  registration_.emplace(health(), static_cast<WatchedWait&>(*this));
}

void DeviceQueue::note_message_timeout(const StreamInfo& where, milliseconds timeout) {
  if (where.is_captured()) {
    const bool has_graphs = !context_->graph_token().expired();
    replayed_message_timeout_ =
        std::max(timeout, has_graphs ? replayed_message_timeout_.load() : 0ms);
    return;
  }
  message_timeout_ = std::max(timeout, has_open_message() ? message_timeout_.load() : 0ms);
  last_message_ = last_completion_id_ + 1;
}

cudaStream_t DeviceQueue::resolve(int device, StreamView stream) {
  if (stream.is_set()) return stream.get();
  order({device, cudaStreamLegacy}, {device, streams_[device].get()});
  return streams_[device].get();
}

void DeviceQueue::Position::await_on(cudaStream_t stream, unsigned long long id_of_stream) const {
  if (done != nullptr && stream_id != id_of_stream && read(*done) < completion_id)
    StreamMemOps().wait(*done, completion_id).queue(stream);
}

StreamOp DeviceQueue::open(const Submission& submission) {
  const StreamInfo& where = submission.where;
  if (where.is_captured()) return open_captured(submission);
  if (last_completion_id_ >= Progress::kMaxQueued)
    await_unless_failed(last_completion_id_ + 1 - Progress::kMaxQueued);
  health().check();
  const StreamOp stream_op{resolve(where.device, where.stream), &status_, last_completion_id_ + 1};
  const unsigned long long stream_id =
      where.stream.is_set() ? where.stream_id : id_of(stream_op.stream);
  const Position previous = last_;
  previous.await_on(stream_op.stream, stream_id);
  last_ = {&status_.done, stream_op.completion_id, stream_id};
  if (!submission.is_one_kernel) await_turn(stream_op);
  for (DeviceQueue* other : submission.joined) {
    if (other->last_ != previous) other->last_.await_on(stream_op.stream, stream_id);
    other->last_ = last_;
    other->await_turn(stream_op);
  }
  await_buffers(submission, stream_op.stream);
  note_buffers(submission);
  return stream_op;
}

// What this queue and the joined ones hold is ahead of the call already.
void DeviceQueue::await_buffers(const Submission& submission, cudaStream_t stream) {
  for (DeviceQueue* other : submission.all) {
    if (other->last_.done == &status_.done) continue;
    std::vector<OpenBuffer>& open = other->open_buffers_;
    if (!open.empty() && read(other->status_.done) >= open.back().position.completion_id)
      open.clear();
    if (const OpenBuffer* last = find_conflict(open, submission.buffers))
      last->position.await_on(stream, last_.stream_id);
  }
}

// Now and then it drops the buffers of calls so old that `open` has waited for them.
void DeviceQueue::note_buffers(const Submission& submission) {
  if (last_.completion_id % Progress::kMaxQueued == 0) {
    std::erase_if(open_buffers_, [&](const OpenBuffer& buffer) {
      return buffer.position.completion_id + Progress::kMaxQueued <= last_.completion_id;
    });
  }
  for (const BufferUse& use : submission.buffers) {
    if (use.bytes > 0) open_buffers_.push_back({use, last_});
  }
}

StreamOp DeviceQueue::open_captured(const Submission& submission) {
  const StreamInfo& where = submission.where;
  const RelaxedCapture relaxed;
  context_->note_capture(where);
  const bool is_traced = host_comm_.job()->trace() != nullptr;
  StreamOp stream_op{where.stream.get(), &status_, 0, where.capture_id};
  if (submission.is_one_kernel && !is_traced) {
    stream_op.replay = {1, health().recorder().latest_bytes()};
  } else {
    if (!proxy_) proxy_.emplace(host_comm_, status_);
    stream_op.proxy = &*proxy_;
  }
  const auto follow = [&](DeviceQueue& queue) {
    if (queue.last_capture_ == where.capture_id) queue.last_captured_.await_on(stream_op.stream);
    if (stream_op.proxy == nullptr) return;
    queue.make_turn(where.device);
    if (std::exchange(queue.turn_capture_, where.capture_id) != where.capture_id)
      queue.await_turn(stream_op);
  };
  follow(*this);
  for (DeviceQueue* other : submission.joined) follow(*other);
  await_captured_buffers(submission);
  return stream_op;
}

// On one stream, a wait would only give the graph a further edge. Each thread has a per-thread
// stream of its own.
void DeviceQueue::CapturedPosition::await_on(cudaStream_t other) const {
  if (other != stream || stream == cudaStreamPerThread) wait(other, *event);
}

void DeviceQueue::await_captured_buffers(const Submission& submission) const {
  for (const DeviceQueue* other : submission.all) {
    if (other == this || other->last_capture_ != submission.where.capture_id) continue;
    if (const CapturedBuffer* last = find_conflict(other->captured_buffers_, submission.buffers))
      last->position.await_on(submission.where.stream.get());
  }
}

void DeviceQueue::close_captured(const Submission& submission) {
  const StreamInfo& where = submission.where;
  const CapturedPosition position{std::make_shared<Event>(where.device), where.stream.get()};
  position.event->record(where.stream);
  const auto lead = [&](DeviceQueue& queue) {
    if (std::exchange(queue.last_capture_, where.capture_id) != where.capture_id)
      queue.captured_buffers_.clear();
    queue.last_captured_ = position;
  };
  lead(*this);
  for (DeviceQueue* other : submission.joined) lead(*other);
  for (const BufferUse& use : submission.buffers) {
    if (use.bytes > 0) captured_buffers_.push_back({use, position});
  }
}

// The first turn comes after the calls that were queued without one.
void DeviceQueue::make_turn(int device) {
  const auto [turn, is_new] = turns_.try_emplace(device, device);
  if (!is_new || last_.done == nullptr || read(*last_.done) >= last_.completion_id) return;
  last_.await_on(own_stream(device).get(), id_of(own_stream(device).get()));
  turn->second.record(own_stream(device));
}

void DeviceQueue::await_turn(const StreamOp& stream_op) const {
  for (const auto& [device, turn] : turns_) {
    TUTTI_CHECK(cudaStreamWaitEvent(stream_op.stream, turn.get(),
                                    stream_op.is_captured() ? cudaEventWaitExternal : 0));
  }
}

void DeviceQueue::pass_turn(int device, const StreamOp& stream_op) {
  if (turns_.empty()) return;
  TUTTI_CHECK(cudaEventRecordWithFlags(turns_.try_emplace(device, device).first->second.get(),
                                       stream_op.stream,
                                       stream_op.is_captured() ? cudaEventRecordExternal : 0));
}

Work DeviceQueue::close(const Submission& submission, const StreamOp& stream_op) {
  const StreamInfo& where = submission.where;
  // To throw without waiting would hand the buffers back too soon, so the Work has any failure.
  if (!where.is_captured())
    last_completion_id_.store(stream_op.completion_id, std::memory_order_relaxed);
  if (stream_op.proxy != nullptr) {
    proxy_->add_call(stream_op.stream, where.capture_id,
                     describe_capture(submission, health().recorder()));
  }
  if (!submission.is_one_kernel || stream_op.proxy != nullptr) {
    pass_turn(where.device, stream_op);
    for (DeviceQueue* other : submission.joined) other->pass_turn(where.device, stream_op);
  }
  if (where.is_captured()) {
    close_captured(submission);
    return {};
  }
  Work result = work(stream_op.completion_id);
  if (submission.is_blocking) result.wait();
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
  if (!stream_op.is_captured()) await(last_completion_id_ = stream_op.completion_id);
}

void DeviceQueue::block_stream(uint64_t completion_id, StreamView stream) {
  if (!reached(completion_id)) context_->block_stream(status_.done, completion_id, stream);
}

// The limit spares programs whose ranks issue calls in different orders a deadlock. Beside a longer
// wait, the time slices that an event wait wastes hardly count.
void DeviceQueue::block_thread(uint64_t completion_id) {
  if (!context_->is_time_sliced()) return;
  for (const Countdown countdown(50ms); !reached(completion_id) && !countdown.is_over();)
    std::this_thread::yield();
}

void DeviceQueue::sleep_on(uint64_t /*completion_id*/, microseconds time) {
  sleep_between_polls(time / 4);
  if (time >= 10ms) context_->find_fault();
}

void DeviceQueue::await_unless_failed(uint64_t completion_id) {
  for (Backoff backoff(health().oversubscribed());
       read(status_.done) < completion_id && !health().failed();) {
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
  return read(status_.done) >= last;
}

void DeviceQueue::detach() {
  write(status_.is_watched, 0);
  write(status_.abort, 1);
  if (proxy_) proxy_->close();
}

void DeviceQueue::retire() {
  registration_.reset();
  proxy_.reset();
}

void DeviceQueue::unblock() {
  context_->warn_of_replays();
  write(status_.abort, 1);
}

std::optional<Stall> DeviceQueue::stall() {
  const uint64_t expired = read(status_.expired);
  const uint64_t word = expired != 0 ? expired : read(status_.stall);
  if (word == 0) return std::nullopt;
  const auto report = std::bit_cast<StallWord>(word);
  Stall stall{report.sequence, report.step, local_ranks_.at(report.peer), report.mismatched != 0};
  if (stall.is_message())
    stall.timeout = has_open_message() ? message_timeout_ : replayed_message_timeout_;
  if (expired != 0) stall.timeout = 1ms;
  return stall;
}

std::optional<Error> DeviceQueue::found_error() {
  const CountsReport& report = status_.bad_counts;
  const uint64_t sequence = read(report.sequence);
  if (sequence == 0) return std::nullopt;
  return counts_error(sequence, report.rank, report.fault);
}

std::optional<Error> DeviceQueue::pending_error() {
  const uint64_t expired = read(status_.expired);
  if (expired == 0) return std::nullopt;
  const auto stall = std::bit_cast<StallWord>(expired);
  return unexplained_timeout(stall.sequence, local_ranks_.at(stall.peer));
}

}  // namespace tutti::cuda
