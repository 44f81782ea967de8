#pragma once

#include <cstddef>
#include <memory>

#include "transport/sockets/descriptor.h"

namespace tutti {

// Zeroed memory that other processes can map, given the descriptor. It has no name, so nothing is
// left behind by a kill, and the size of /dev/shm does not limit it.
Descriptor create_segment(size_t bytes);

// Gives this process new, zeroed pages in place of the whole ones in a part of a mapped segment.
// Other processes keep the old.
void replace_pages(std::byte* data, size_t bytes);

// Owns a mapping.
class Mapping {
 public:
  Mapping() = default;
  // All of a segment.
  explicit Mapping(const Descriptor& segment);
  // Zeroed pages of this process alone.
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
