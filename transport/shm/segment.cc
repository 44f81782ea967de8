#include "transport/shm/segment.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "core/error.h"
#include "core/threads.h"

namespace tutti {
namespace {

struct stat status_of(int segment) {
  struct stat status {};
  checked(fstat(segment, &status), "read the size of shared memory");
  return status;
}

#ifdef TUTTI_THREAD_SANITIZER
// ThreadSanitizer knows memory by its address, so ranks that are threads must share one mapping.
struct View {
  void* data;
  int users;
};
std::mutex views_mutex;
auto& views = *new std::map<ino_t, View>;

void* map(size_t bytes, int flags, int descriptor) {
  const auto anew = [&] {
    return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  };
  if (descriptor < 0) return anew();
  const std::lock_guard lock(views_mutex);
  View& view = views[status_of(descriptor).st_ino];
  if (view.users == 0) view.data = anew();
  if (view.data != MAP_FAILED) ++view.users;
  return view.data;
}

void unmap(void* data, size_t bytes) {
  const std::lock_guard lock(views_mutex);
  const auto view = std::find_if(views.begin(), views.end(),
                                 [&](auto& entry) { return entry.second.data == data; });
  if (view != views.end() && --view->second.users > 0) return;
  if (view != views.end()) views.erase(view);
  munmap(data, bytes);
}
#else
void* map(size_t bytes, int flags, int descriptor) {
  return mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, descriptor, 0);
}
void unmap(void* data, size_t bytes) { munmap(data, bytes); }
#endif

}  // namespace

Descriptor create_segment(size_t bytes) {
  // The kernel accepts any size here, and kills the process once it touches too much.
  struct sysinfo machine {};
  checked(sysinfo(&machine), "read the size of memory");
  const size_t total = (machine.totalram + machine.totalswap) * machine.mem_unit;
  if (bytes > total)
    fail(ErrorCode::system, "cannot allocate {} bytes: this host has {}", bytes, total);

  Descriptor segment = Descriptor::open([] { return memfd_create("tutti", MFD_CLOEXEC); });
  if (!segment) fail_errno("create shared memory");
  const QuietWrites quiet;  // The kernel counts it as a file.
  checked(ftruncate(segment.get(), static_cast<off_t>(bytes)), "size shared memory");
  return segment;
}

void replace_pages(std::byte* data, size_t bytes) {
  const size_t page = getpagesize();
  const size_t skip = -reinterpret_cast<uintptr_t>(data) % page;
  const size_t size = bytes > skip ? (bytes - skip) / page * page : 0;
  if (size == 0) return;
  madvise(data + skip, size, MADV_REMOVE);  // Or the memory would be held twice.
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
  madvise(data, bytes, MADV_HUGEPAGE);  // Only a wish.
}

void Mapping::Unmap::operator()(std::byte* data) const { unmap(data, bytes); }

}  // namespace tutti
