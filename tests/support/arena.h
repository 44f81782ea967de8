#pragma once

#include <cstring>
#include <memory>
#include <span>

#include "tests/support/ranks.h"

namespace tutti::test {

enum class Memory { ordinary, allocated, registered, pool, mapped, managed };

// A rank's buffers in a layout, and an image of them on the host.
class Arena {
 public:
  // Collective. On the device, ranks spread over all GPUs if the route allows it.
  static std::unique_ptr<Arena> make(const TestLayout& layout, Communicator& comm, size_t bytes,
                                     Memory memory = Memory::ordinary);
  virtual ~Arena() = default;

  // Both are ordered on the stream. A `late` upload first holds the stream up, so that a call that
  // did not wait for it would read old data.
  virtual void upload(size_t bytes, bool late = false) = 0;
  virtual void download(size_t bytes) = 0;
  // Keeps the stream busy, with no help from the host.
  virtual void hold_up(std::chrono::milliseconds /*time*/) {}
  virtual StreamView stream() const { return {}; }
  // Collective. Makes `calls`, or with `in_graphs` captures them and replays that graph once.
  virtual void run(Communicator& /*comm*/, const std::function<void()>& calls) { calls(); }

  Options on_stream(Options options = {}) const {
    options.stream = stream();
    return options;
  }
  template <class T>
  Buffer buffer(size_t first, size_t count) const {
    return {reinterpret_cast<T*>(data) + first, count};
  }
  template <class T>
  T* image_as() const {
    return reinterpret_cast<T*>(image);
  }

  std::byte* data = nullptr;
  std::byte* image = nullptr;
  size_t size = 0;
  bool in_graphs = false;
};

// The GPU of a rank's arenas.
int arena_device(const TestLayout& layout, int rank);
std::unique_ptr<Arena> make_device_arena(const TestLayout& layout, Communicator& comm, size_t bytes,
                                         Memory memory);

}  // namespace tutti::test
