#pragma once

// Shared memory segments (memfd) and their mappings.

#include <cstddef>
#include <memory>

#include "transport/sockets/descriptor.h"

namespace tutti {

// Creates zeroed memory that other processes can map, given the descriptor. It has no name, so a
// killed process leaves nothing behind, and the size of /dev/shm does not limit it.
Descriptor create_segment(size_t bytes);

// Replaces the whole pages within a range of a mapped segment by private, zeroed pages. Other
// processes keep their shared mapping, so their late writes cannot reach this process.
void replace_pages(std::byte* data, size_t bytes);

// Owns a mapping.
class Mapping {
 public:
  Mapping() = default;
  // Maps all of a segment.
  explicit Mapping(const Descriptor& segment);
  // Maps zeroed pages that are private to this process.
  explicit Mapping(size_t bytes);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return data_.get_deleter().bytes; }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(std::byte* data) const;
  };
  Mapping(size_t bytes, int flags, int descriptor);

  std::unique_ptr<std::byte, Unmap> data_{nullptr, Unmap{0}};
};

}  // namespace tutti
