#pragma once

// Ownership of file descriptors, with care for fork(2) and for closed standard streams.

#include <sys/types.h>
#include <unistd.h>

#include <functional>
#include <string_view>
#include <utility>

namespace tutti {

// Occupies, for good, whichever of 0, 1 and 2 are closed. A program may still print to them, and
// its text must not end up in a socket of tutti's, or of a library that tutti calls.
void reserve_standard_streams();

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  // Owns the descriptor that `make` opens, and keeps it off 0, 1 and 2. Empty, with errno set, if
  // `make` fails.
  static Descriptor open(const std::function<int()>& make);
  // Like `open`, but a forked child does not keep the file open. A child's copy of a socket would
  // hide this process's death from its peers.
  static Descriptor unshared(const std::function<int()>& make);
  // A new non-blocking eventfd.
  static Descriptor event();
  Descriptor(Descriptor&& other) noexcept { *this = std::move(other); }
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    std::swap(unshared_, other.unshared_);
    return *this;
  }
  ~Descriptor();

  // Writes all of `bytes` to a file. On failure, the error reads "cannot <action>".
  void write_at(off_t offset, std::string_view bytes, std::string_view action) const;

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
  bool unshared_ = false;
};

}  // namespace tutti
