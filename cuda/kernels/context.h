#pragma once

// What all kernels share: the words through which a kernel and its host report to each other.
//
// Each kernel has a header with its arguments and two functions. `launch_*` queues the kernel.
// `load_*` must run at set-up: CUDA otherwise loads a kernel at its first launch, and loading waits
// for running kernels, which may be waiting for this rank. Type and operation are run-time values,
// so that the kernels are few enough to load them all.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

#include "collective/dynamic_counts.h"
#include "cuda/limits.h"

namespace tutti::cuda {

// Ranges are cut at multiples of the GPU's cache line, so that neighbouring blocks share no line.
inline constexpr size_t kGpuCacheLine = 128;

// A word that a stream waits on until it is not 0. Its users set and clear the low half. After a
// failure the host sets the high half, which ends all waits for good.
struct alignas(8) StreamFlag {
  uint32_t value;
  uint32_t is_released;
};

// Describes a long wait to the host's watchdog. One word, so that the host reads it atomically.
struct StallWord {
  static constexpr int kPeerBits = 4;
  static constexpr int kStepBits = 15;

  uint64_t peer : kPeerBits;  // The local rank that is late.
  uint64_t mismatched : 1;    // The peer has reached this step, but in a different call.
  uint64_t step : kStepBits;  // Low bits only. A change shows progress.
  uint64_t sequence : 44;     // As in KernelContext.
};
static_assert(kMaxLocalRanks <= 1 << StallWord::kPeerBits, "StallWord::peer holds a local rank");

// As in Counters, for calls in graphs.
struct ReplayCounts {
  unsigned long long calls;
  unsigned long long bytes;
};

// The first fault that a kernel has found in the counts of an alltoallv_dynamic.
struct CountsReport {
  uint64_t sequence;  // Of the call, or 0. Publishes the rest.
  int rank;
  CountsFault fault;
};

// The words between a rank's kernels and its host, in pinned host memory.
struct Status {
  alignas(64) uint64_t done;   // The completion ID of the last finished call. Publishes its output.
  alignas(64) uint64_t abort;  // From the host: waiting kernels must give up.
  alignas(64) uint64_t stall;  // The StallWord of a wait in progress, or 0.
  uint64_t is_watched;         // From the host: the watchdog enforces timeouts, so kernels do not.
  uint64_t expired;            // The StallWord of a kernel that enforced its own timeout.
  alignas(64) uint64_t token;  // The dummy data of a barrier, which runs as a small allreduce.
  alignas(64) uint64_t doorbell;  // These two are the ReplayProxy's.
  alignas(64) uint64_t is_answered;
  ReplayCounts fetched;  // The ReplayCounter's.
  CountsReport bad_counts;
};

// What a kernel needs to report stalls and completion to its host.
struct KernelContext {
  uint64_t sequence;       // The collective's number in its communicator. 0 for sends and receives.
  uint64_t completion_id;  // Written to `status->done` at the end, unless it is 0.
  uint64_t timeout_ns;
  Status* status;
  ReplayCounts replay;  // Added to `GridState::replayed` at each run.
};

// What the blocks of one kernel share, in device memory. Both counters are 0 between kernels.
struct GridState {
  uint32_t finished_blocks;  // See is_last_to_finish.
  uint32_t tile_counter;     // See ReduceCopy::share_with_grid.
  // Set for good by the first thread that gives up a wait. Other blocks poll this word far more
  // often than `Status::abort`, since reads of one word in host memory queue up.
  uint64_t gave_up;
  ReplayCounts replayed;  // In device memory, since a store to the host's would delay each replay.
};

}  // namespace tutti::cuda
