#pragma once

// Runs a rank's Monitor on a real thread, clock and sockets.

#include <condition_variable>
#include <thread>

#include "collective/health/monitor.h"
#include "collective/health/process_waits.h"
#include "collective/health/socket_network.h"
#include "collective/health/status_server.h"
#include "core/settings.h"

namespace tutti {

// One thread serves all the rank's groups. It carries no data, so it keeps answering while the
// program computes, or waits in the wrong call. Thread-safe.
class MonitorThread {
 public:
  // Returns once the monitor is linked to its neighbours. `job_id` is the same on all ranks.
  MonitorThread(ConnectionManager& connection_manager,
                const std::shared_ptr<const JobLayout>& layout, const Settings& settings,
                uint32_t job_id);
  ~MonitorThread();

  // These are as in Monitor.
  void watch(const std::shared_ptr<Health>& health, uint64_t parent, bool by_shrink);
  void unwatch(Health& health);
  void pass_on_last_error(const Health& health);
  void withdraw(const Health& health, const Failure& reason);

  // Fails the group, and blocks until its members agree on the survivors. Throws if this rank is
  // not among them, or if `chain->caller` fails meanwhile.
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
  ProcessWaits process_waits_;
  StatusServer status_server_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti
