#include <tutti/cuda/stream.h>

#include <utility>

#include <tutti/cuda/device.h>

#include "cuda/runtime/driver.h"

namespace tutti::cuda {

void EventView::record(StreamView stream) const {
  TUTTI_CHECK(cudaEventRecord(event_, stream.get()));
}

void EventView::synchronize() const { TUTTI_CHECK(cudaEventSynchronize(event_)); }

bool EventView::is_done() const {
  const cudaError_t status = cudaEventQuery(event_);
  if (status != cudaErrorNotReady) TUTTI_CHECK_WITH(status, "querying an event");
  return status == cudaSuccess;
}

Event::Event(int device, unsigned flags) : EventView(nullptr), device_(device) {
  const DeviceScope scope(device);
  cudaEvent_t event = nullptr;
  TUTTI_CHECK(cudaEventCreateWithFlags(&event, flags));
  EventView::operator=(event);
}

Event::Event(Event&& other) noexcept
    : EventView(std::exchange<EventView>(other, nullptr)), device_(other.device_) {}

Event& Event::operator=(Event&& other) noexcept {
  std::swap<EventView>(*this, other);
  std::swap(device_, other.device_);
  return *this;
}

Event::~Event() {
  if (get() != nullptr)
    clean_up_on(
        device_, [](void* event) { cudaEventDestroy(static_cast<cudaEvent_t>(event)); }, get());
}

Stream::Stream(int device, unsigned flags, int priority) : stream_(nullptr, Destroy{device}) {
  const DeviceScope scope(device);
  cudaStream_t stream = nullptr;
  TUTTI_CHECK(cudaStreamCreateWithPriority(&stream, flags, priority));
  stream_.reset(stream);
}

void Stream::Destroy::operator()(cudaStream_t stream) const noexcept {
  clean_up_on(
      device, [](void* handle) { cudaStreamDestroy(static_cast<cudaStream_t>(handle)); }, stream);
}

void Stream::synchronize() const {
  const DeviceScope scope(device());
  cuda::synchronize(*this);
}

void synchronize(StreamView stream) { TUTTI_CHECK(cudaStreamSynchronize(stream.get())); }

void wait(StreamView stream, EventView event) {
  TUTTI_CHECK(cudaStreamWaitEvent(stream.get(), event.get()));
}

const Stream& DeviceStreams::operator[](int device) {
  const std::lock_guard lock(mutex_);
  if (device < 0 || device >= std::ssize(streams_)) {
    require_device(device);
    streams_.resize(device + 1);
  }
  if (!streams_[device]) streams_[device] = std::make_unique<Stream>(device);
  return *streams_[device];
}

void DeviceStreams::synchronize() {
  const std::lock_guard lock(mutex_);
  for (const auto& stream : streams_) {
    if (stream) stream->synchronize();
  }
}

}  // namespace tutti::cuda
