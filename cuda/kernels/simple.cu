#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/simple.cuh"
#include "cuda/kernels/simple.h"

namespace tutti::cuda {
namespace {

// A large collective on the `peer` or `pinned` route, through scratch memory. Each block:
//   1. takes its own range of the buffers through the rounds of run_simple;
//   2. if a wait was given up, fills that range of the output with NaN;
//   3. counts itself finished. The last block reports completion to the host.
template <bool Lean>
TUTTI_KERNEL void tutti_simple(const __grid_constant__ CollArgs args,
                               const __grid_constant__ Peers peers, const SimpleSteps steps) {
  const auto work = [&] { return SimpleWork{args.in, args.out, range_of_block(args)}; };
  prepare_simple(args, peers, steps, work);
  pdl_wait();
  BlockSync sync(args, peers);
  sync.finish(run_simple<Lean>(args, peers, steps, sync),
              [&] { poison_output(args, peers.rank, range_of_block(args)); });
}

}  // namespace

void load_simple_kernel() { load<tutti_simple<true>, tutti_simple<false>>(); }

void launch_simple(const CollArgs& args, const Peers& peers, SimpleSteps steps, unsigned blocks,
                   cudaStream_t stream) {
  const Grid grid{blocks, !args.is_long, !peers.on_one_gpu()};
  if (args.is_lean()) return launch<tutti_simple<true>>(grid, stream, args, peers, steps);
  launch<tutti_simple<false>>(grid, stream, args, peers, steps);
}

}  // namespace tutti::cuda
