#include "transport/sockets/descriptor.h"

#include <fcntl.h>
#include <pthread.h>

#include <mutex>
#include <set>

#include "core/fork.h"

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

}  // namespace

Descriptor Descriptor::unshared(const std::function<int()>& open) {
  const std::lock_guard lock(the_unshared().mutex);
  Descriptor result(open());
  if (result) result.unshared_ = the_unshared().numbers.insert(result.number_).second;
  return result;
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
