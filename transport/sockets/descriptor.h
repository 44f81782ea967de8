#pragma once

#include <unistd.h>

#include <functional>
#include <utility>

namespace tutti {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  // One that a forked child does not get: its copy of a socket would hide this process's death.
  // Empty, with errno set, if `open` fails.
  static Descriptor unshared(const std::function<int()>& open);

  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(unshared_, other.unshared_);
    return *this;
  }
  ~Descriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
  bool unshared_ = false;
};

}  // namespace tutti
