#pragma once

#include "core/types.h"

namespace tutti {

// Sizes at which the routes cut their work or change protocol. All ranks must have the same.
// Users cannot set them; tests shrink them, so that small buffers cross every boundary.
struct Thresholds {
  // memory: the most that a rank posts in one step.
  size_t slot_bytes = 256 * kKiB;
  // memory: an allreduce takes one shot while all inputs together are at most this,
  size_t one_shot_bytes = 6 * kKiB;
  // and a reduce, whose other ranks need not wait, while the root receives at most this.
  size_t one_shot_root_bytes = 96 * kKiB;
  // memory: registered buffers below this go through the slots, which take one step, not two.
  size_t host_zero_copy_bytes = 2 * kKiB;
  // network: a ring's message, and the chunk of a pipelined tree or chain.
  size_t message_bytes = 1 * kMiB;
  size_t pipeline_bytes = 256 * kKiB;
  // network: the least that is worth a stripe, and the most stripes (0: as the cores allow).
  size_t stripe_bytes = 512 * kKiB;
  int stripes = 0;
  // network: what is received before it is reduced, so that it is still in the cache.
  size_t slice_bytes = 256 * kKiB;
  // Several ranks on each of several hosts: the least and the most that one carries at a time.
  size_t min_shard_bytes = 32 * kKiB;
  size_t shard_bytes = 4 * kMiB;
  // peer: the flag rides in the data while a rank receives at most this much.
  size_t ll_bytes = 512 * kKiB;
  // peer: and in an allreduce of up to this size, in two shots.
  size_t ll_two_shot_bytes = 512 * kKiB;
  // From this size, a kernel is bound by memory and no longer by its launch.
  size_t long_kernel_bytes = 8 * kMiB;
  // peer: what one block sends in one step, on a GPU that is full of them.
  size_t block_step_bytes = 256 * kKiB;
  // shared-gpu: what goes through host memory, for each of up to four ranks.
  size_t bounce_bytes = 256 * kKiB;
  // staged: one pinned chunk.
  size_t staged_bytes = 4 * kMiB;
  // staged: from this size, the GPU does the additions of a reduce-scatter.
  size_t gpu_reduce_bytes = 16 * kMiB;

  // Machines that tests do not have, played on one.
  int (*host_of)(int rank) = nullptr;
  bool replicas_on_distinct_gpus = false;
  bool without_peer_access = false;
  bool lose_peer_writes = false;
};

inline Thresholds thresholds;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

}  // namespace tutti
