#pragma once

#include "collective/routes/dynamic_route.h"
#include "cuda/kernels/relay.h"
#include "cuda/launch_args.h"
#include "cuda/same_gpu_threads.h"

namespace tutti::cuda {

DynamicArgs make_dynamic_args(const Call& call, const Plan& plan);

// `alltoallv_dynamic` where no kernel can wait for another rank's. As on `staged`, a host thread
// carries chunks between the ranks' pinned memory, and the caller waits for nothing:
//
//   1. the stream copies the counts out, and the thread exchanges and checks them;
//   2. step i of the stream copies out chunk i of each part, and copies in chunk i - 2;
//   3. round i of the thread carries chunk i.
//
// The stream's steps are queued before the counts are known, so they cover this rank's capacity,
// and those past its data do nothing. The thread's rounds cover the longest part of any rank, and
// those past this rank's capacity need no step.
class DynamicRelay final : private HostRoute, private WatchedWait {
 public:
  explicit DynamicRelay(const SetupContext& setup);  // Collective.

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op);

 private:
  // A call takes one number for its counts, and one for each chunk. Ordinary calls count on from
  // the last, and each replay from 0.
  struct Counters {
    alignas(64) uint64_t filled;   // From the stream. Publishes its counts, or its chunk.
    alignas(64) uint64_t carried;  // From the thread. Publishes the bounds, or the others' chunks.
  };
  struct Words {
    Counters ordinary;
    Counters replayed;
    alignas(64) uint64_t has_failed;  // For good. It is set before any stream is released.
  };
  // The working space of one thread.
  struct Workspace {
    std::vector<size_t> bounds;
    std::vector<size_t> out_bounds;
    std::vector<int64_t> counts;
  };
  // What a thread needs of a call.
  struct Sizes {
    size_t in_bytes;
    size_t out_bytes;
    size_t element;
    size_t chunks;
  };

  Sizes sizes_of(const Call& call, const Plan& plan) const;
  int64_t* pinned_counts() const;
  size_t* pinned_bounds() const;
  std::byte* cells(bool incoming, size_t chunk) const;

  template <class Await>
  void carry(HostComm& comm, Workspace& workspace, const Call& call, const Sizes& sizes,
             Counters& counters, uint64_t earlier, Await await);
  size_t exchange_counts(HostComm& comm, Workspace& workspace, const Call& call,
                         const Sizes& sizes);
  void add_replay_task(const Call& call, const Sizes& sizes, const StreamOp& stream_op);
  void run(const Call& call, const Plan& plan) override;
  void unblock() override;

  HostComm& host_comm_;
  int rank_;
  int ranks_;
  size_t chunk_bytes_;
  size_t cell_set_bytes_;
  unsigned blocks_;
  uint64_t queued_ = 0;   // The numbers that ordinary calls have taken,
  uint64_t carried_ = 0;  // and those that the progress thread has passed.
  uint64_t calls_ = 0;
  Workspace of_progress_;
  Workspace of_replays_;
  SameGpuThreads same_gpu_threads_;
  std::optional<Pinned<Words>> words_;  // The counts, the bounds and the cells follow.
  std::optional<WaitRegistration> registration_;
};

}  // namespace tutti::cuda
