#pragma once

#include <sys/mman.h>

#include <tutti/cuda/memory.h>

#include "core/error.h"
#include "transport/shm/segment.h"

namespace tutti::cuda {

// Host pages that every GPU can reach, at the host's addresses, and that hold a T.
template <class T>
class Pinned {
 public:
  // A device must be current.
  explicit Pinned(Mapping pages = Mapping(sizeof(T)))
      : pages_(std::move(pages)),
        pinned_(pages_.data(), pages_.size(), cudaHostRegisterPortable | cudaHostRegisterMapped) {
    // After a fork, a write could otherwise move this process to a copy that the GPU does not see.
    madvise(pages_.data(), pages_.size(), MADV_DONTFORK);
    void* seen = nullptr;
    TUTTI_CHECK(cudaHostGetDevicePointer(&seen, pages_.data(), 0));
    if (seen != pages_.data())
      fail(ErrorCode::cuda, "this GPU does not see pinned memory at its host address");
  }

  T* get() const { return pages_.as<T>(); }
  T* operator->() const { return get(); }
  T& operator*() const { return *get(); }
  // The pages stay mapped, but only the host may use them afterwards.
  void unpin() { pinned_ = PinnedRange(); }

 private:
  Mapping pages_;
  PinnedRange pinned_;
};

}  // namespace tutti::cuda
