#pragma once

#include <tutti/cuda/allocator.h>
#include <tutti/cuda/check.h>
#include <tutti/cuda/stream.h>

#include <cstring>

#include "rank.h"

namespace tutti::nccl {

// Where one call runs: on its stream, or for host memory at once, behind what the stream holds.
class Placement {
 public:
  Placement(const Rank& rank, bool on_device, cudaStream_t stream) : device_(rank.device()) {
    if (device_) scope_.emplace(*device_);
    if (on_device)
      stream_ = stream;
    else if (device_)
      cuda::synchronize(StreamView(stream));
  }

  // Without data, a call goes where the rank lives. So does a captured one, whose memory may be the
  // graph's own.
  static bool is_on_device(const Rank& rank, const void* data, cudaStream_t stream) {
    if (!rank.device()) return false;
    if (data == nullptr || cuda::device_of(data)) return true;
    auto capture = cudaStreamCaptureStatusNone;
    TUTTI_CHECK(cudaStreamIsCapturing(stream, &capture));
    return capture != cudaStreamCaptureStatusNone;
  }

  StreamView stream() const { return stream_; }

  // Valid for this call.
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
  std::optional<cuda::DeviceScope> scope_;
  StreamView stream_;
  std::vector<std::vector<char>> on_host_;
  std::vector<std::unique_ptr<char[], cuda::Deleter>> on_device_;
};

}  // namespace tutti::nccl
