#pragma once

#include <thread>

#include "collective/host_comm.h"
#include "collective/p2p/protocol.h"
#include "core/on_demand_thread.h"

namespace tutti {

// Sends and receives on host memory. All that are open progress together, driven by the threads
// that wait in them, and by a thread of its own for those that nobody waits in. Thread-safe.
class P2pEngine final : private WatchedWait {
 public:
  explicit P2pEngine(HostComm& host_comm);
  ~P2pEngine();
  // Waits for what is open.
  void finish();
  // In a failed group: returns once no buffer is in use.
  void release_buffers();

  // Returns when all parcels are done, or with `async` at once.
  Work submit(std::span<const P2pOp> ops, milliseconds timeout, bool async);
  bool has_blocking_call();

 private:
  void add_stalls(std::vector<Stall>& stalls) override;
  void publish_stalls();
  void check_deadlines();
  std::shared_ptr<P2pRequest> acquire_request();
  void retire(P2pRequest& request);
  bool sweep(std::vector<pollfd>* wakeups);
  // Until `awaited` is done, or with null until all in the background are.
  void progress_until_done(std::unique_lock<std::mutex>& lock, const P2pRequest* awaited);
  void run();

  HostComm& host_comm_;
  std::mutex mutex_;
  P2pProtocol protocol_;
  std::vector<std::shared_ptr<P2pRequest>> open_;
  std::vector<std::shared_ptr<P2pRequest>> request_pool_;  // A few, to use again.
  size_t in_background_ = 0;
  std::optional<ExitHold::Pending> pending_;
  std::shared_ptr<AwaitedPeers> awaited_peers_;
  std::vector<Deadline> last_awaited_;

  // The monitor must not wait for `mutex_`, so it asks a driving thread for a copy of the waits.
  std::atomic<bool> stalls_wanted_{false};
  std::mutex stalls_mutex_;
  std::vector<Stall> stalls_;  // Written under both locks.
  uint64_t polls_ = 0;
  RunningClock own_clock_;

  OnDemandThread thread_;
};

}  // namespace tutti
