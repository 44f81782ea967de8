#include "transport/shm/segment.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/cgroup.h"
#include "core/error.h"
#include "core/threads.h"
#include "core/types.h"

namespace tutti {
namespace {

struct stat status_of(int segment) {
  struct stat status {};
  checked(fstat(segment, &status), "read the size of shared memory");
  return status;
}

#ifdef TUTTI_THREAD_SANITIZER
// ThreadSanitizer tracks memory by address, so ranks that are threads must share one mapping.
struct SharedMapping {
  void* data;
  int users;
};
std::mutex shared_mappings_mutex;
auto& shared_mappings = *new std::map<ino_t, SharedMapping>;

void* map(size_t bytes, int flags, int descriptor) {
  const auto map_new = [&] {
    return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  };
  if (descriptor < 0) return map_new();
  const std::lock_guard lock(shared_mappings_mutex);
  SharedMapping& shared = shared_mappings[status_of(descriptor).st_ino];
  if (shared.users == 0) shared.data = map_new();
  if (shared.data != MAP_FAILED) ++shared.users;
  return shared.data;
}

void unmap(void* data, size_t bytes) {
  const std::lock_guard lock(shared_mappings_mutex);
  const auto shared = std::find_if(shared_mappings.begin(), shared_mappings.end(),
                                   [&](auto& entry) { return entry.second.data == data; });
  if (shared != shared_mappings.end() && --shared->second.users > 0) return;
  if (shared != shared_mappings.end()) shared_mappings.erase(shared);
  munmap(data, bytes);
}
#else
void* map(size_t bytes, int flags, int descriptor) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
}
void unmap(void* data, size_t bytes) { munmap(data, bytes); }
#endif

// The kernel accepts any size, and kills the process once it touches too much. So check first.
void require_room_for(size_t bytes) {
  constexpr size_t kFitsAnywhere = 16 * kMiB;  // Which saves reading a dozen files.
  if (bytes <= kFitsAnywhere) return;
  struct sysinfo machine {};
  checked(sysinfo(&machine), "read the size of memory");
  const size_t total = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (bytes > total)
    fail(ErrorCode::system, "cannot allocate {} bytes: this host has {}", bytes, total);
  const auto limit = read_memory_limit(machine.totalswap * machine.mem_unit);
  if (limit && bytes > *limit) {
    fail(ErrorCode::system,
         "cannot allocate {} bytes: the memory limit of this process's cgroup (its container or "
         "job) is {}",
         bytes, *limit);
  }
}

}  // namespace

Descriptor create_segment(size_t bytes) {
  require_room_for(bytes);
  Descriptor segment = Descriptor::open([] { return memfd_create("tutti", MFD_CLOEXEC); });
  if (!segment) fail_errno("create shared memory");
  const QuietWrites quiet;  // `ulimit -f` applies to a memfd, and would raise SIGXFSZ.
  checked(ftruncate(segment.get(), static_cast<off_t>(bytes)), "size shared memory");
  return segment;
}

void replace_pages(std::byte* data, size_t bytes) {
  const size_t page = getpagesize();
  const size_t skip = -reinterpret_cast<uintptr_t>(data) % page;
  const size_t size = bytes > skip ? (bytes - skip) / page * page : 0;
  if (size == 0) return;
  madvise(data + skip, size, MADV_REMOVE);  // Frees the shared pages.
  if (mmap(data + skip, size, PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1,
           0) == MAP_FAILED)
    fail_errno("take new pages for the output of a failed call");
}

Mapping::Mapping(const Descriptor& segment)
    : Mapping(status_of(segment.get()).st_size, MAP_SHARED, segment.get()) {}

Mapping::Mapping(size_t bytes) : Mapping(bytes, MAP_PRIVATE | MAP_ANONYMOUS, -1) {}

Mapping::Mapping(size_t bytes, int flags, int descriptor) {
  void* data = map(bytes, flags, descriptor);
  if (data == MAP_FAILED) fail_errno("map memory");
  data_ = {static_cast<std::byte*>(data), Unmap{bytes}};
  // Best effort. Where pages have 64 KiB, a huge one has 512 MiB, which a small segment must not
  // take.
  const size_t page = getpagesize();
  if (bytes >= page * (page / sizeof(void*))) madvise(data, bytes, MADV_HUGEPAGE);
}

void Mapping::Unmap::operator()(std::byte* data) const { unmap(data, bytes); }

}  // namespace tutti
