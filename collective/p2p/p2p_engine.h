#pragma once

// The progress engine for sends and receives on host memory.

#include "collective/host_comm.h"
#include "collective/p2p/protocol.h"
#include "core/on_demand_thread.h"

namespace tutti {

// All open messages progress together. Threads in blocking calls drive the protocol themselves, and
// an on-demand thread drives it while async requests are open. Thread-safe.
class P2pEngine final : private WatchedWait {
 public:
  explicit P2pEngine(HostComm& host_comm);
  ~P2pEngine();
  // Cancels the deferred receives that have no match, and starts the other messages' timeouts.
  void end_deferral();
  // Waits for the open async requests, but for the receives that it cancels, and stops the thread.
  void finish();
  // For a failed group: abandons all requests, and returns once no buffer is in use.
  void release_buffers();

  // Returns when all `ops` are done, or at once with `async`.
  Work submit(std::span<const P2pOp> ops, milliseconds timeout, bool async,
              bool defer_timeout = false);

  Health& health() const { return *host_comm_.health(); }

 private:
  void add_stalls(std::vector<Stall>& stalls) override;
  void publish_stalls();
  void check_deadlines();
  std::span<const P2pOp> finish_at_once(std::span<const P2pOp> ops);
  std::shared_ptr<P2pRequest> acquire_request();
  void retire(P2pRequest& request);
  bool sweep(std::vector<pollfd>* wakeups);
  // Runs until `awaited` is done or, if that is null, until all async requests are.
  void progress_until_done(std::unique_lock<std::mutex>& lock, const P2pRequest* awaited);
  void run();

  HostComm& host_comm_;
  std::mutex mutex_;
  P2pProtocol protocol_;
  std::vector<std::shared_ptr<P2pRequest>> open_;
  std::vector<std::shared_ptr<P2pRequest>> request_pool_;  // Finished ones, for reuse.
  size_t in_background_ = 0;                               // How many of `open_` are async.
  std::optional<ExitHold::Pending> pending_;
  std::vector<P2pOp> unfinished_;  // Working space.
  std::shared_ptr<Completion> finished_;
  std::shared_ptr<AwaitedPeers> awaited_peers_;
  std::vector<Deadline> last_awaited_;

  // The monitor must not wait for `mutex_`. It reads a copy of the stalls, and sets this flag to
  // have a progressing thread refresh that copy. The flag publishes nothing.
  std::atomic<bool> stalls_wanted_{false};
  std::mutex stalls_mutex_;
  std::vector<Stall> stalls_;  // Written under both locks.
  uint64_t polls_ = 0;
  RunningClock own_clock_;

  OnDemandThread thread_;
};

}  // namespace tutti
