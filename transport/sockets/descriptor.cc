#include "transport/sockets/descriptor.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <array>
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

// Occupies whichever of 0, 1 and 2 are closed, so that a new descriptor gets a higher number.
// O_PATH makes reads and writes there fail, as on a closed descriptor.
class StdioReservation {
 public:
  StdioReservation() {
    std::array<pollfd, 3> numbers{{{0, 0, 0}, {1, 0, 0}, {2, 0, 0}}};
    poll(numbers.data(), numbers.size(), 0);
    for (size_t i = 0; i < numbers.size(); ++i)
      held_[i] = (numbers[i].revents & POLLNVAL) != 0 ? ::open("/", O_PATH | O_CLOEXEC) : -1;
  }
  ~StdioReservation() {
    const int error = errno;
    for (const int number : held_) {
      if (number >= 0) close(number);
    }
    errno = error;
  }

 private:
  std::array<int, 3> held_{};
};

}  // namespace

Descriptor Descriptor::open(const std::function<int()>& make) {
  const std::lock_guard lock(unshared_registry().mutex);
  const StdioReservation held;
  return Descriptor(make());
}

Descriptor Descriptor::unshared(const std::function<int()>& make) {
  const std::lock_guard lock(unshared_registry().mutex);
  const StdioReservation held;
  Descriptor result(make());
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
