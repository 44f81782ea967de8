#pragma once

// What the collective kernels (ll, simple, zero_copy, shared_gpu) share: the description of a call,
// and the layout of the scratch memory through which ranks communicate.

#include "collective/shape.h"
#include "cuda/kernels/context.h"

namespace tutti::cuda {

inline constexpr unsigned kMaxBlocks = 256;  // Of a kernel that uses BlockSync.

// One rank's arguments to one collective.
struct CollArgs : KernelContext {
  CollShape shape;  // `shape.bounds` is a host pointer: kernels use shape_of().
  const std::byte* in;
  std::byte* out;
  Reduction reduction;
  double factor;       // Scales this rank's input before the reduction, as NCCL's PreMulSum does.
  uint64_t signature;  // A hash of this call and all before it. Equal on all ranks that agree.
  bool is_long;        // The call is bound by memory bandwidth, and not by launch latency.
  bool has_floats;     // A failed call then fills its output with NaN.
  size_t bounds[kMaxLocalRanks + 1];  // A copy of `shape.bounds`, unless that is null.

  // Whether this rank only copies, or sums f32, f16 or bf16, 16 bytes at a time. A kernel with just
  // those loops has an eighth of the code, and spills few registers.
  bool is_lean() const {
    const auto addresses = reinterpret_cast<uintptr_t>(in) | reinterpret_cast<uintptr_t>(out);
    return (addresses | shape.bytes | shape.stride) % 16 == 0 && shape.bounds == nullptr &&
           factor == 1 && (reduction.sums_model_floats() || !shape.reduces());
  }
};

// What a block writes to the same block of another rank at a barrier.
struct alignas(32) SyncFlag {
  uint64_t header;  // Step and signature. Publishes the other fields, and the step's data.
  int64_t in;       // Zero-copy: the offsets of the sender's buffers from its PeerPtrs entries,
  int64_t out;
  double factor;  // and the sender's CollArgs::factor.
};

// A rank's own state, in device memory. Counters live here, since a CUDA graph replays the same
// arguments. The alignment is for the slots that follow: a warp's access takes whole cache lines.
struct alignas(512) Control : GridState {
  static constexpr unsigned kGraphCounters = 256;

  unsigned long long
      steps[kMaxBlocks];  // By block: the steps taken in all calls so far, and a lock.
  // Tile counters for captured calls, since replays may overlap with each other and other calls.
  uint32_t graph_tile_counters[kGraphCounters];
};

// By block, parity of the step, and sender.
using SyncFlags = SyncFlag[kMaxBlocks][2][kMaxLocalRanks];

// Where the ranks' scratch memory is.
enum class Medium : uint8_t {
  one_gpu,
  own_gpus,  // Each rank's is on its GPU. Ranks store to each other's, and load only their own.
  host,      // Every access crosses PCIe, so a chunk that all ranks need is stored only once.
};

// The scratch memory of all ranks of the `peer` or `pinned` route. Each rank's is laid out as:
//
//   SyncFlags
//   LL slots      [block][parity of the step][sender], of kLlSlotBytes each
//   Simple slots  [block][parity of the step][sender], of simple_slot_bytes each
struct Peers {
  static constexpr size_t kLlSlotBytes = kThreads * 16;  // A thread has 8 of data and 8 of flags.

  Control* control;
  int rank;
  unsigned blocks;  // How many blocks have slots. A launch may use fewer.
  Medium medium;
  bool prefetches;  // Simple: the blocks are too few to keep memory busy, and leave room in L2.
  uint32_t simple_slot_bytes;
  uint32_t max_polled_bytes;           // LL: the most that a rank polls for, word by word.
  std::byte* scratch[kMaxLocalRanks];  // By rank, as mapped into this process.

  TUTTI_INLINE bool on_one_gpu() const { return medium == Medium::one_gpu; }
  TUTTI_INLINE bool in_host_memory() const { return medium == Medium::host; }
};

// Which ranks own a shard of a whole vector. All bytes of a broadcast or reduce cross the root's
// link once anyway, so between GPUs the root is spared.
struct ShardOwners {
  int ranks;
  int spared;  // -1 if none is.

  TUTTI_INLINE static ShardOwners of(const CollShape& shape, bool on_one_gpu) {
    const bool spares_root = !on_one_gpu && !shape.is_allreduce() && shape.ranks > 2;
    return {shape.ranks, spares_root ? shape.root : -1};
  }
  TUTTI_INLINE int count() const { return spared < 0 ? ranks : ranks - 1; }
  TUTTI_INLINE Range shard(Range whole, int rank) const {
    if (rank == spared) return {whole.begin, 0};
    return whole.shard(spared >= 0 && rank > spared ? rank - 1 : rank, count(), kGpuCacheLine);
  }
};

// The memory that holds each rank's input and output, as mapped into this process.
struct PeerPtrs {
  std::byte* in[kMaxLocalRanks];
  std::byte* out[kMaxLocalRanks];
};

}  // namespace tutti::cuda
