#pragma once

// Owners and views of CUDA streams and events.

#include <cuda_runtime_api.h>

#include <memory>
#include <mutex>
#include <vector>

#include <tutti/export.h>
#include <tutti/options.h>

namespace tutti::cuda {

/// A borrowed event.
class TUTTI_API EventView {
 public:
  EventView(cudaEvent_t event) noexcept : event_(event) {}

  cudaEvent_t get() const noexcept { return event_; }
  void record(StreamView stream) const;
  void synchronize() const;
  bool is_done() const;

 private:
  cudaEvent_t event_;
};

/// Owns an event.
class TUTTI_API Event : public EventView {
 public:
  explicit Event(int device, unsigned flags = cudaEventDisableTiming);
  Event(Event&& other) noexcept;
  Event& operator=(Event&& other) noexcept;
  ~Event();

 private:
  int device_;
};

/// Owns a stream. `tutti::StreamView` is the view of one.
class TUTTI_API Stream {
 public:
  explicit Stream(int device, unsigned flags = cudaStreamNonBlocking, int priority = 0);

  cudaStream_t get() const noexcept { return stream_.get(); }
  operator StreamView() const noexcept { return get(); }
  int device() const noexcept { return stream_.get_deleter().device; }
  void synchronize() const;

 private:
  struct Destroy {
    int device;
    void operator()(cudaStream_t stream) const noexcept;
  };
  std::unique_ptr<CUstream_st, Destroy> stream_;
};

TUTTI_API void synchronize(StreamView stream);
/// Makes later work on `stream` wait for `event`.
TUTTI_API void wait(StreamView stream, EventView event);

/// One stream for each device, made when first asked for. Thread-safe.
class TUTTI_API DeviceStreams {
 public:
  const Stream& operator[](int device);
  /// Waits for the streams that exist.
  void synchronize();

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

}  // namespace tutti::cuda
