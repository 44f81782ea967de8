#pragma once

#include "cuda/launch_args.h"
#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

// Some machines advertise peer access and then lose the writes. So `peer` and `pinned` begin with a
// checked allreduce by each protocol.
class PeerSelfTest {
 public:
  // Collective. Throws Unusable on all ranks if any fails.
  void run(const SetupContext& setup, const Peers& peers);

 private:
  struct Memory {
    Status status;  // Its own, so that its failure does not fail the communicator.
    std::array<uint32_t, 1024> values;
  };

  void check_allreduce(const SetupContext& setup, const Peers& peers, bool use_ll);

  Pinned<Memory> memory_;
};

}  // namespace tutti::cuda
