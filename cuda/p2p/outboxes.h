#pragma once

#include "cuda/p2p/copy_fifo.h"
#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

// An alltoallv among processes on one GPU. Each rank lends its scratch memory as a CopyFifo to
// every peer, so a chunk is as large as an alltoall's. And it copies a chunk for all peers between
// two waits, since each wait costs it its time slice.
class Outboxes final : private WatchedWait {
 public:
  // Collective. `scratch` has each rank's memory, of `bytes` each.
  Outboxes(const SetupContext& setup, std::span<std::byte* const> scratch, size_t bytes);

  // Leaves out a rank's part for itself.
  void alltoallv(const Call& call, std::span<const P2pOp> ops, const StreamOp& stream_op);
  // Before any other use of this rank's scratch memory: the stream waits until the peers have read
  // it.
  void await_readers(const StreamOp& stream_op);

 private:
  void add_stalls(std::vector<Stall>& stalls) override;
  void unblock() override;

  int rank_;
  size_t slot_bytes_;
  std::optional<Pinned<CopyFifo>> fifos_;  // By sender, then by receiver.
  std::map<int, CopyFifoPair> peers_;
  bool has_unread_ = false;
  bool has_graphs_ = false;  // A replay may then use the scratch memory at any time.
  std::atomic<milliseconds> timeout_{0ms};
  std::optional<WaitRegistration> registration_;
};

}  // namespace tutti::cuda
