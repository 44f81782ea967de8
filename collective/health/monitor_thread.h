#pragma once

#include <condition_variable>
#include <thread>

#include "collective/health/monitor.h"
#include "collective/health/socket_network.h"
#include "core/settings.h"

namespace tutti {

// Runs a rank's Monitor: one thread, whatever the number of groups. It carries no data, so it
// answers while the program computes, or waits in the wrong call. Thread-safe.
class MonitorThread {
 public:
  // Returns once it is linked to its neighbours.
  MonitorThread(ConnectionManager& connection_manager,
                const std::shared_ptr<const JobLayout>& layout, const Settings& settings);
  ~MonitorThread();

  // These are as in Monitor.
  void watch(const std::shared_ptr<Health>& health, uint64_t parent, bool by_shrink);
  void unwatch(Health& health);
  void pass_on_last_error(const Health& health);
  void withdraw(const Health& health, const Failure& reason);

  // Agrees with the others on who is left of a group, which fails. Fails the chain's caller, and
  // throws, if this rank is not among them. Gives up if that caller fails.
  RankSet shrink(const Health& health, const std::shared_ptr<ShrinkChain>& chain);

 private:
  void await_neighbours(milliseconds timeout);
  Clock::duration step(std::vector<pollfd>& interests);
  void run();
  void stop();
  void wake() const;

  const Descriptor wakeup_ = Descriptor::event();
  std::mutex mutex_;
  std::condition_variable stepped_;
  SocketNetwork network_;
  Monitor monitor_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti
