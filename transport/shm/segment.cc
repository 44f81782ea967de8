#include "transport/shm/segment.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include "core/error.h"

namespace tutti {
namespace {

size_t size_of_segment(const Descriptor& segment) {
  struct stat status {};
  checked(fstat(segment.get(), &status), "read the size of shared memory");
  return static_cast<size_t>(status.st_size);
}

}  // namespace

Descriptor create_segment(size_t bytes) {
  // The kernel accepts any size here, and kills the process once it touches too much.
  struct sysinfo machine {};
  checked(sysinfo(&machine), "read the size of memory");
  const size_t total = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (bytes > total)
    fail(ErrorCode::system, "cannot allocate {} bytes: this host has {}", bytes, total);

  Descriptor segment(checked(memfd_create("tutti", MFD_CLOEXEC), "create shared memory"));
  checked(ftruncate(segment.get(), static_cast<off_t>(bytes)), "size shared memory");
  return segment;
}

Mapping::Mapping(const Descriptor& segment)
    : Mapping(size_of_segment(segment), MAP_SHARED, segment.get()) {}

Mapping::Mapping(size_t bytes) : Mapping(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1) {}

Mapping::Mapping(size_t bytes, int flags, int descriptor) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) fail_errno("map memory");
  data_ = {static_cast<std::byte*>(data), Unmap{bytes}};
  madvise(data, bytes, MADV_HUGEPAGE);  // Only a wish.
}

void Mapping::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

}  // namespace tutti
