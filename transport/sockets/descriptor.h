#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <functional>
#include <string_view>
#include <utility>

namespace tutti {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  // Takes what `make` returns, which is never 0, 1 or 2: a program that has closed those may still
  // print. Empty, with errno set, if `make` fails.
  static Descriptor open(const std::function<int()>& make);
  // The same, and a forked child does not get it: its copy of a socket would hide this process's
  // death.
  static Descriptor unshared(const std::function<int()>& make);
  // An eventfd.
  static Descriptor event();
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(unshared_, other.unshared_);
    return *this;
  }
  ~Descriptor();

  // For a file. `action` completes "cannot ...".
  void write_at(off_t offset, std::string_view bytes, std::string_view action) const;

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
  bool unshared_ = false;
};

}  // namespace tutti
