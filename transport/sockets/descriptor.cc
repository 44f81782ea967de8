#include "transport/sockets/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <mutex>
#include <set>

#include "core/error.h"
#include "core/fork.h"
#include "core/threads.h"

namespace tutti {
namespace {

// The open descriptors that came from `Descriptor::unshared`.
struct UnsharedRegistry {
  std::mutex mutex;  // Held across fork(2), so no fork falls between opening and registering.
  std::set<int> numbers;
};
UnsharedRegistry& unshared_registry();

// Points each unshared descriptor at /dev/null. Closing them would free their numbers for reuse,
// and the child's copies of their owners would later close the wrong files.
void replace_unshared_in_child() {
  ++forks;
  const std::set<int>& numbers = unshared_registry().numbers;
  if (!numbers.empty()) {
    close(*numbers.begin());  // Makes room, should the process be at its limit.
    const int null_device = open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (const int number : numbers) dup3(null_device, number, O_CLOEXEC);
    if (!numbers.contains(null_device)) close(null_device);
  }
  unshared_registry().mutex.unlock();
}

// Never destroyed: a communicator may be a global.
UnsharedRegistry& unshared_registry() {
  static UnsharedRegistry* const all = [] {
    pthread_atfork([] { unshared_registry().mutex.lock(); },
                   [] { unshared_registry().mutex.unlock(); }, replace_unshared_in_child);
    return new UnsharedRegistry;
  }();
  return *all;
}

int open_above_standard_streams(const std::function<int()>& make) {
  reserve_standard_streams();
  const int number = make();
  if (number < 0 || number > STDERR_FILENO) return number;
  // Another thread has just closed that number.
  const Descriptor low(number);
  return fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
}

}  // namespace

// Each open takes the lowest free number. With O_PATH, reads and writes fail as on a closed one.
void reserve_standard_streams() {
  int number = 0;
  while (number >= 0 && number <= STDERR_FILENO) number = open("/", O_PATH | O_CLOEXEC);
  if (number >= 0) close(number);
}

Descriptor Descriptor::open(const std::function<int()>& make) {
  const std::lock_guard lock(unshared_registry().mutex);
  return Descriptor(open_above_standard_streams(make));
}

Descriptor Descriptor::unshared(const std::function<int()>& make) {
  const std::lock_guard lock(unshared_registry().mutex);
  Descriptor result(open_above_standard_streams(make));
  if (result) result.unshared_ = unshared_registry().numbers.insert(result.number_).second;
  return result;
}

Descriptor Descriptor::event() {
  Descriptor result = open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); });
  if (!result) fail_errno("create an event descriptor");
  return result;
}

void Descriptor::write_at(off_t offset, std::string_view bytes, std::string_view action) const {
  const QuietWrites quiet;
  while (!bytes.empty()) {
    const ssize_t written = checked(pwrite(number_, bytes.data(), bytes.size(), offset), action);
    bytes.remove_prefix(written);
    offset += written;
  }
}

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  std::unique_lock<std::mutex> lock;
  if (unshared_) {
    lock = std::unique_lock(unshared_registry().mutex);
    unshared_registry().numbers.erase(number_);
  }
  close(number_);
}

}  // namespace tutti
