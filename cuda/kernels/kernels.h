#pragma once

// The kernels' arguments, and their launches. A kernel takes type and operation as run-time values,
// so there are few of them, and all can be loaded before any has to wait.

#include <cuda_runtime_api.h>

#include "collective/shape.h"
#include "cuda/limits.h"

namespace tutti::cuda {

inline constexpr unsigned kThreads = 512;
inline constexpr unsigned kMaxBlocks = 256;
// Less than this is not worth another block.
inline constexpr size_t kTileBytes = kThreads * 32UL;

// A wait that has lasted, in one word, so that it is read whole.
struct StallWord {
  uint64_t peer : 4;
  uint64_t mismatched : 1;
  uint64_t step : 15;
  uint64_t sequence : 44;
};

// Between a rank's kernels and its host, in pinned memory.
struct Status {
  alignas(64) uint64_t done;   // The ticket of the last finished call. Publishes its output.
  alignas(64) uint64_t abort;  // From the host: give up.
  alignas(64) uint64_t stall;  // A StallWord, or 0.
  uint64_t is_watched;         // From the host: the monitor keeps the deadlines.
  uint64_t expired;            // The StallWord of a kernel that met its own deadline.
  alignas(64) uint64_t token;  // What a barrier reduces.
};

// What a kernel that waits for other ranks owes its host.
struct KernelContext {
  uint64_t sequence;       // 0 for sends and receives.
  uint64_t completion_id;  // Written to `status->done` at the end, unless it is 0.
  uint64_t timeout_ns;
  Status* status;
};

// One rank's side of one collective.
struct CollArgs : KernelContext {
  CollShape shape;  // A non-null `bounds` stands for the array below.
  size_t bounds[kMaxLocalRanks + 1];
  const std::byte* in;
  std::byte* out;
  Reduction reduction;
  double factor;
  uint64_t signature;
  bool is_long;  // What counts is memory's bandwidth, and no longer the launch.
  bool has_floats;
};

// What one block posts to the same block of another rank.
struct alignas(32) SyncFlag {
  uint64_t header;  // Step and signature. Publishes the rest, and the step's data.
  int64_t in;       // Registered memory: where the buffers are in their regions.
  int64_t out;
  double factor;
};

// What the blocks of a kernel share, in device memory.
struct GridState {
  uint32_t finished_blocks;
  uint32_t tile_counter;  // See ReduceCopy.
  uint64_t gave_up;       // Spares most blocks asking the host, where reads of one word queue up.
};

// The start of a rank's scratch memory. Counters live here, since a graph replays its arguments.
// Aligned for the lanes behind it, so that a warp's access takes whole cache lines.
struct alignas(512) Control : GridState {
  // shared-gpu: the step whose notes block 0 has fetched. Publishes them, or gave_up.
  uint64_t opened;
  uint32_t steps[kMaxBlocks];
  SyncFlag sync_flag[kMaxBlocks][2][kMaxLocalRanks];  // By block, parity of the step, and sender.
};

// The scratch memory of all ranks of the `peer` route. After Control, each block has, for each
// parity, a lane per sender for flagged words; then the same for bulk data.
struct Peers {
  static constexpr size_t kLlSlotBytes = kThreads * 16;  // Half of it is flags.

  std::byte* scratch[kMaxLocalRanks];
  int rank;
  unsigned blocks;
  bool on_one_gpu;
  bool prefetches;  // The blocks are too few to keep memory busy, and leave room in the cache.
  size_t simple_slot_bytes;
};

// Each rank's registered buffers, as this rank reaches them.
struct PeerPtrs {
  std::byte* in[kMaxLocalRanks];
  std::byte* out[kMaxLocalRanks];
};

// What the ranks of the `shared-gpu` route share, in pinned memory. Their trays follow it.
struct alignas(512) SharedGpuControl {
  static constexpr size_t kDescriptors = 512;

  struct alignas(64) Word {
    uint64_t value;
  };
  Word arrived[kMaxLocalRanks];  // The step whose input is ready.
  Word done[kMaxLocalRanks];     // The step whose output is ready.
  Word running;  // The step whose kernel may be using the ranks' registered buffers, or 0.
  Word failed;   // Some rank has given up, and may be reusing its buffers.
  SyncFlag descriptors[kDescriptors]
                      [kMaxLocalRanks];  // By step, from the hosts. `header` is the signature.
};

// One step of the `shared-gpu` route.
struct SharedGpuStep {
  SharedGpuControl* host_control;
  Control* control;
  uint64_t step;
  size_t at;  // With `chunk_bytes` above 0, the other ranks' buffers hold just that window, packed.
  size_t chunk_bytes;
};

// Buffers of one rank: folds the first `sources` of them into the sinks.
struct LocalReduceArgs {
  static constexpr int kMaxBuffers = 64;
  static constexpr int kGridStates = 256;

  std::byte* buffers[kMaxBuffers];
  int sources;
  int first_sink, sinks;
  size_t bytes;
  Reduction reduction;
  double factor;  // For a lone source.
  // One of the GPU's kGridStates that no other running kernel has, or -1. The rest needs one.
  int grid_state = -1;
  bool is_long = false;  // These are as in CollArgs.
  uint64_t completion_id = 0;
  Status* status = nullptr;
};

// Copies between small buffers and their places in one.
struct PackArgs {
  static constexpr int kMaxBuffers = 128;

  std::byte* buffers[kMaxBuffers];
  uint32_t offsets[kMaxBuffers];
  uint32_t sizes[kMaxBuffers];
  int count;
  std::byte* packed;
  bool unpack;
};

// The first launch of a kernel loads it, which waits for running ones, and those may wait for us.
void load_ll_kernel();
void load_simple_kernel();
void load_zero_copy_kernel();
void load_shared_gpu_kernel();
void load_local_kernels();

void launch_ll(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
               cudaStream_t stream);
void launch_simple(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
                   cudaStream_t stream);
void launch_zero_copy(const CollArgs& args, const Peers& peers, const PeerPtrs& peer_ptrs,
                      unsigned blocks, cudaStream_t stream);
void launch_shared_gpu(const CollArgs& args, const SharedGpuStep& gpu_step,
                       const PeerPtrs& peer_ptrs, unsigned blocks, cudaStream_t stream);
void launch_local_reduce(const LocalReduceArgs& fold, unsigned blocks, cudaStream_t stream);
void launch_pack(const PackArgs& pack, unsigned blocks, cudaStream_t stream);

}  // namespace tutti::cuda
