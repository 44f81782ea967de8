#include "cuda/queue_context.h"

#include "cuda/graphs/graph_memory.h"

namespace tutti::cuda {
namespace {

// They end with the last communicator, after which the program may reset its GPUs.
std::shared_ptr<DeviceStreams> share_utility_streams() {
  static std::mutex mutex;
  static auto* shared = new std::weak_ptr<DeviceStreams>;  // Calls may come at exit.
  const std::lock_guard lock(mutex);
  std::shared_ptr<DeviceStreams> streams = shared->lock();
  if (!streams) *shared = streams = std::make_shared<DeviceStreams>();
  return streams;
}

}  // namespace

QueueContext::QueueContext(HostComm& host_comm, int device, size_t queues)
    : health_(host_comm.health()),
      log_(host_comm.log()),
      statuses_(Mapping(queues * sizeof(Status))),
      utility_streams_(share_utility_streams()) {
  watch(device);
}

StreamInfo QueueContext::validate(int device, StreamView stream) {
  cudaStream_t handle = stream.is_set() ? stream.get() : utility_stream(device).get();
  auto capture = cudaStreamCaptureStatusNone;
  unsigned long long id = 0;
  if (stream.is_set()) TUTTI_CHECK(cudaStreamGetCaptureInfo(handle, &capture, &id));
  if (capture == cudaStreamCaptureStatusInvalidated)
    throw_invalid("an earlier error has invalidated the stream's graph capture");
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

void QueueContext::watch(int device) {
  utility_stream(device);
  const std::lock_guard lock(mutex_);
  watched_.insert(device);
}

void QueueContext::order(DeviceStream leader, DeviceStream follower) {
  if (leader == follower) return;
  const DeviceScope leading(leader.device);
  const Event& event = events_.try_emplace(leader.device, leader.device).first->second;
  event.record(leader.stream);
  const DeviceScope following(follower.device);
  wait(follower.stream, event);
}

void QueueContext::note_time_sliced(int device) {
  const std::lock_guard lock(mutex_);
  time_sliced_device_ = device;
}

bool QueueContext::is_time_sliced() {
  const std::lock_guard lock(mutex_);
  return time_sliced_device_.has_value();
}

// A wait on memory gives up the process's time slice, and a wait for an event does not.
void QueueContext::block_stream(const uint64_t& word, uint64_t value, StreamView stream) {
  const std::lock_guard lock(mutex_);
  if (!time_sliced_device_) return;
  const DeviceScope scope(*time_sliced_device_);
  StreamMemOps().wait(word, value).queue(stream.get());
}

bool QueueContext::find_fault() try {
  if (is_lost_) return true;
  const std::lock_guard lock(mutex_);
  for (const int device : watched_) {
    const DeviceScope scope(device);
    const RelaxedCapture relaxed;
    const cudaError_t status = cudaStreamQuery(utility_stream(device).get());
    if (status != cudaErrorNotReady)
      TUTTI_CHECK_WITH(status, fmt::format("GPU {} has faulted", device));
  }
  return false;
} catch (const Error& error) {
  health_->fail(error);
  return is_lost_ = true;
}

void QueueContext::note_capture(const StreamInfo& where) {
  captured_devices_.insert(where.device);
  if (std::exchange(last_capture_, where.capture_id) == where.capture_id) return;
  std::shared_ptr<void> token = graph_token_.lock();
  if (!token) graph_token_ = token = std::make_shared<char>();
  retain_in_graph(where.stream.get(), token);
  may_replay_ = true;
}

// The warning is all that tells a program that only replays graphs.
void QueueContext::warn_of_replays() {
  if (!may_replay_.exchange(false) || health_->is_closing()) return;
  log_(LogLevel::warn,
       "a communicator with calls in CUDA graphs has failed, and their replays give no results any "
       "more: {}",
       message_of(health_->error()));
}

void QueueContext::await_replays() {
  if (graph_token_.expired()) return;
  for (const int device : captured_devices_) {
    clean_up_on(
        device, [](void* /*unused*/) { cudaDeviceSynchronize(); }, nullptr);
  }
}

void QueueContext::retire() {
  const std::lock_guard lock(mutex_);
  time_sliced_device_.reset();
  watched_.clear();
  utility_streams_.reset();
  statuses_.unpin();
}

}  // namespace tutti::cuda
