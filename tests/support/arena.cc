#include "tests/support/arena.h"

#include <thread>

namespace tutti::test {
namespace {

class HostArena final : public Arena {
 public:
  HostArena(Communicator& comm, size_t bytes, Memory memory) : data_(bytes), image_(bytes) {
    if (memory == Memory::allocated) registration_ = comm.allocate(bytes);
    if (memory == Memory::registered) registration_ = comm.register_memory(data_);
    data =
        memory == Memory::ordinary ? data_.data() : static_cast<std::byte*>(registration_.data());
    image = image_.data();
    size = bytes;
  }

  void upload(size_t bytes, bool late) override {
    if (late) std::this_thread::sleep_for(300us);
    std::memcpy(data, image, bytes);
  }
  void download(size_t bytes) override { std::memcpy(image, data, bytes); }

 private:
  std::vector<std::byte> data_;
  std::vector<std::byte> image_;
  RegisteredMemory registration_;
};

}  // namespace

std::unique_ptr<Arena> Arena::make([[maybe_unused]] const TestLayout& layout, Communicator& comm,
                                   size_t bytes, Memory memory) {
#ifdef TUTTI_HAVE_CUDA
  if (layout.device) return make_device_arena(layout, comm, bytes, memory);
#endif
  return std::make_unique<HostArena>(comm, bytes, memory);
}

}  // namespace tutti::test
