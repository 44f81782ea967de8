#pragma once

#include <tutti/tutti.h>

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "premultiply.h"
#include "status.h"

namespace tutti::nccl {

// The object behind an ncclComm_t. Each call holds a shared_ptr to it, so another thread can abort
// and destroy the handle during the call.
class Rank {
 public:
  // Sets `*handle` at once, because inside a group the rank connects only at ncclGroupEnd.
  // Without a `device`, the rank works on host memory only.
  static std::shared_ptr<Rank> make(std::optional<int> device, int max_blocks, ncclComm_t* handle);
  static std::shared_ptr<Rank> find(ncclComm_t handle);
  static std::shared_ptr<Rank> remove(ncclComm_t handle);
  // Removes the handle of a rank that has not connected, unless an abort has done so.
  void drop_handle();

  // Also does the device set-up, so that even the first call can be captured in a graph.
  void connect(Communicator comm);
  Communicator& comm();
  std::optional<int> device() const { return device_; }
  int max_blocks() const { return max_blocks_; }

  // Ends the open calls. A connect goes on, but then fails.
  void abort();
  // Ends the open calls. That is no error of the communicator's: it can still be split or shrunk.
  void revoke();
  bool is_revoked() const { return is_revoked_; }
  // `comm`, or if that has failed, its survivors. The first such call is collective among those.
  Communicator& working_comm();
  // The same, but throws if a rank is missing.
  Communicator& complete_comm();

  // Waits for the open calls and replays. No further call may follow.
  void finalize();
  bool is_finalized() const { return is_finalized_; }
  // The same, but aborts them if they do not finish soon.
  void finalize_or_abort();

  ncclRedOp_t add(const Factor& factor);
  std::optional<Factor> factor(ncclRedOp_t op) const;
  void remove(ncclRedOp_t op);

  ncclWindow_t add(RegisteredMemory memory);
  void remove(ncclWindow_t window);

 private:
  void throw_if_aborted() const;  // With the lock held.

  std::optional<int> device_;
  int max_blocks_ = 0;
  std::optional<Communicator> comm_;
  std::optional<Communicator> survivors_;
  bool is_aborted_ = false;
  std::atomic<bool> is_revoked_{false};    // Publishes nothing.
  std::atomic<bool> is_finalized_{false};  // Nor does this.
  mutable std::mutex mutex_;
  std::map<int, Factor> factors_;
  std::list<RegisteredMemory> windows_;
};

}  // namespace tutti::nccl
