#pragma once

#include <tutti/cuda/allocator.h>
#include <tutti/cuda/check.h>
#include <tutti/cuda/stream.h>

#include <cstring>

#include "rank.h"

namespace tutti::nccl {

// The device, stream and temporary buffers of one call. A call on device memory runs on its stream.
// A call on host memory first waits for the stream, and then runs on this thread.
class CallScope {
 public:
  CallScope(const Rank& rank, bool on_device, cudaStream_t stream) : device_(rank.device()) {
    if (device_) device_scope_.emplace(*device_);
    if (on_device)
      stream_ = stream;
    else if (device_)
      cuda::synchronize(StreamView(stream));
  }

  // On a rank with a GPU, a call without data counts as a device call. So does a captured call,
  // whose memory may belong to the graph and so not be recognised as device memory.
  static bool is_on_device(const Rank& rank, const void* data, cudaStream_t stream) {
    if (!rank.device()) return false;
    if (data == nullptr || cuda::device_of(data)) return true;
    auto capture = cudaStreamCaptureStatusNone;
    TUTTI_CHECK(cudaStreamIsCapturing(stream, &capture));
    return capture != cudaStreamCaptureStatusNone;
  }

  StreamView stream() const { return stream_; }

  // Scratch memory that lasts for this call, on the same side as the call's buffers.
  void* temporary(size_t bytes) {
    if (!stream_.is_set()) return on_host_.emplace_back(bytes).data();
    return on_device_.emplace_back(cuda::allocate_temporary<char>(bytes, *device_, stream_)).get();
  }

  void copy(void* to, ConstBuffer from) const {
    if (stream_.is_set()) {
      TUTTI_CHECK(cudaMemcpyAsync(to, from.data(), from.bytes(), cudaMemcpyDefault, stream_.get()));
    } else {
      std::memmove(to, from.data(), from.bytes());
    }
  }

 private:
  std::optional<int> device_;
  std::optional<cuda::DeviceScope> device_scope_;
  StreamView stream_;
  std::vector<std::vector<char>> on_host_;
  std::vector<std::unique_ptr<char[], cuda::Deleter>> on_device_;
};

}  // namespace tutti::nccl
