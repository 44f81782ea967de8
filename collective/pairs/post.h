#pragma once

#include <thread>

#include "collective/group.h"
#include "collective/pairs/sorter.h"

namespace tutti {

// Sends and receives on host memory. All that are open progress together, driven by the threads
// that wait in them, and by a thread of its own for those that nobody waits in. Thread-safe.
class Post final : private Probe {
 public:
  explicit Post(Group& group);
  ~Post();
  // Waits for what is open.
  void finish();

  // Returns when all parcels are done, or with `async` at once.
  Work deliver(std::span<const Parcel> parcels, milliseconds timeout, bool async);

 private:
  std::optional<Stall> stall() override;
  std::shared_ptr<Delivery> unused_delivery();
  bool sweep(std::vector<pollfd>* wakeups);
  template <class Done>
  void drive(std::unique_lock<std::mutex>& lock, Done done);
  void run();

  Group& group_;
  std::mutex mutex_;
  Sorter sorter_;
  std::vector<std::shared_ptr<Delivery>> open_;
  std::vector<std::shared_ptr<Delivery>> finished_;  // A few, to use again.
  std::optional<Stall> last_stall_;                  // The monitor's own.
  std::condition_variable news_;
  bool running_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti
