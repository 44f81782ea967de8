#pragma once

// Registered memory, which lets collectives between the ranks of a host run zero-copy.

#include <cstddef>
#include <memory>
#include <utility>

#include <tutti/buffer.h>
#include <tutti/export.h>

namespace tutti {

/// The host, or one GPU by its CUDA index.
class Location {
 public:
  static constexpr Location host() noexcept { return {false, 0}; }
  static constexpr Location device(int index) noexcept { return {true, index}; }

  constexpr bool is_device() const noexcept { return is_device_; }
  constexpr int index() const noexcept { return index_; }

  friend constexpr bool operator==(Location a, Location b) noexcept {
    return a.is_device_ == b.is_device_ && a.index_ == b.index_;
  }
  friend constexpr bool operator!=(Location a, Location b) noexcept { return !(a == b); }

 private:
  constexpr Location(bool is_device, int index) noexcept : is_device_(is_device), index_(index) {}

  bool is_device_;
  int index_;
};

struct Region;

/// Owns memory from `Communicator::allocate`, or a registration from `register_memory`. Calls on
/// any range of it can be zero-copy; docs/calls.md says when. Destroy it once those calls are done,
/// in any order.
class TUTTI_API RegisteredMemory {
 public:
  RegisteredMemory() noexcept = default;
  RegisteredMemory(RegisteredMemory&&) noexcept = default;
  RegisteredMemory& operator=(RegisteredMemory&&) noexcept = default;

  void* data() const noexcept;
  std::size_t bytes() const noexcept;

  /// All of it, as elements of `T`.
  template <class T>
  Buffer as() const noexcept {
    return {static_cast<T*>(data()), bytes() / sizeof(T)};
  }

 private:
  friend class Communicator;
  explicit RegisteredMemory(std::shared_ptr<Region> region) noexcept : region_(std::move(region)) {}

  std::shared_ptr<Region> region_;
};

}  // namespace tutti
