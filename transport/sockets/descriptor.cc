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

struct Unshared {
  std::mutex mutex;  // Held over a fork, which so never falls between opening and listing.
  std::set<int> numbers;
};
Unshared& the_unshared();

// The numbers stay taken, since their owners may yet close them.
void disarm_in_child() {
  ++forks;
  const std::set<int>& numbers = the_unshared().numbers;
  if (!numbers.empty()) {
    close(*numbers.begin());  // Makes room, should the process be at its limit.
    const int blank = open("/dev/null", O_RDONLY | O_CLOEXEC);
    for (const int number : numbers) dup3(blank, number, O_CLOEXEC);
    if (!numbers.contains(blank)) close(blank);
  }
  the_unshared().mutex.unlock();
}

// Never destroyed: a communicator may be a global.
Unshared& the_unshared() {
  static Unshared* const all = [] {
    pthread_atfork([] { the_unshared().mutex.lock(); }, [] { the_unshared().mutex.unlock(); },
                   disarm_in_child);
    return new Unshared;
  }();
  return *all;
}

// Holds those of the standard streams' numbers that are free. To read or write still fails there.
class StandardNumbers {
 public:
  StandardNumbers() {
    std::array<pollfd, 3> numbers{{{0, 0, 0}, {1, 0, 0}, {2, 0, 0}}};
    poll(numbers.data(), numbers.size(), 0);
    for (size_t i = 0; i < numbers.size(); ++i)
      held_[i] = (numbers[i].revents & POLLNVAL) != 0 ? ::open("/", O_PATH | O_CLOEXEC) : -1;
  }
  ~StandardNumbers() {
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
  const std::lock_guard lock(the_unshared().mutex);
  const StandardNumbers held;
  return Descriptor(make());
}

Descriptor Descriptor::unshared(const std::function<int()>& make) {
  const std::lock_guard lock(the_unshared().mutex);
  const StandardNumbers held;
  Descriptor result(make());
  if (result) result.unshared_ = the_unshared().numbers.insert(result.number_).second;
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
    lock = std::unique_lock(the_unshared().mutex);
    the_unshared().numbers.erase(number_);
  }
  close(number_);
}

}  // namespace tutti
