#pragma once

#include <chrono>

#include "core/types.h"

namespace tutti {

// The sizes at which routes cut their work or change protocol, and other tuned limits. All ranks
// must have the same sizes, so users cannot set them. The host's were measured on 16 cores, and the
// device's on one H100 or H200.
struct Thresholds {
  // Route `memory`.

  // The most that a rank publishes in one step: a slot stays in the L2 cache until it is read.
  size_t slot_bytes = 256 * kKiB;
  // With few ranks a slot is smaller, so that the readers start on it sooner.
  size_t slot_bytes_per_rank = 64 * kKiB;
  // An allreduce takes one shot while all inputs together are at most this. Above it, reading every
  // input on every rank costs more than a second step.
  size_t one_shot_bytes = 6 * kKiB;
  // The same for what the root of a reduce receives. It is larger, as only the root reads and
  // waits.
  size_t one_shot_root_bytes = 96 * kKiB;
  // From this size a part goes through its pair's cell. A shorter one is quicker in a slot, whose
  // few lines change cores together with the flag. This and the next were measured on 2 cores.
  size_t pairwise_bytes = 2 * kKiB;
  // Between two ranks, one shot moves no more bytes than two. Above this, two shots still win, by
  // reading and writing each line in one pass.
  size_t pairwise_allreduce_bytes = 32 * kKiB;
  // Smaller registered buffers go through the slots, which take one step where zero-copy takes two.
  size_t host_zero_copy_bytes = 2 * kKiB;

  // Route `network`.

  // A ring's message: long enough to hide a round's latency, and short enough to bound the scratch.
  size_t message_bytes = 1 * kMiB;
  // The chunk of a pipelined tree or chain. The pipeline fills in one chunk for each level.
  size_t pipeline_bytes = 256 * kKiB;
  // The least that pays for waking a stripe's thread.
  size_t stripe_bytes = 512 * kKiB;
  // Stripes times ranks stays below this, since each stripe may connect to every rank.
  int max_connections = 256;
  // What is received before it is reduced, so that it is still in the cache.
  size_t slice_bytes = 256 * kKiB;
  // With more incoming messages than this in a round, slices shrink, to bound the scratch memory.
  size_t max_full_slices = 16;
  // A chunk has a message for each rank. One that needs scratch memory stops growing at this many.
  size_t max_scratch_messages = 16;
  // A broadcast's chunk has at least this many, since its pipeline fills and drains in each chunk.
  size_t min_broadcast_messages = 64;
  // The most stripes that free cores alone justify: more threads no longer speed up one NIC.
  int max_stripe_threads = 4;

  // A smaller call is not compressed: even at 1 Gbit/s, its bytes take about as long as a round.
  size_t compressed_bytes = 16 * kKiB;
  // The plain bytes of a compressed message. The pipeline holds six encoded ones for each rank.
  size_t compressed_message_bytes = 512 * kKiB;

  // Host messages.

  // The largest eager message. Beyond it, a round trip is preferred to buffering and a copy.
  size_t eager_bytes = 16 * kKiB;
  // The most that a receiver buffers for one sender.
  size_t eager_credit_bytes = 256 * kKiB;

  // Zero-copy transports. These are reasoned, and have not been measured on RDMA NICs.

  // From this size a message is posted: copying it twice would take longer than the handshake.
  size_t posted_bytes = 64 * kKiB;
  // A posted message moves in pieces, so that one is reduced while the next arrives. Each piece
  // costs a handshake.
  size_t piece_bytes = 512 * kKiB;

  // Several ranks on each of several hosts.

  // A smaller shard is not worth another rank's messages between hosts.
  size_t min_shard_bytes = 32 * kKiB;
  // The most that a rank sends between hosts at a time, so that the next stage finds it in cache.
  size_t host_shard_bytes = 4 * kMiB;
  // The same on `staged`, whose pipeline of chunks runs dry after each shard.
  size_t device_shard_bytes = 64 * kMiB;
  // And the least, where a call is cut so that its stages overlap.
  size_t min_device_shard_bytes = 8 * kMiB;
  // Bounds the memory in which a host's parts are packed.
  size_t hierarchy_scratch_bytes = 16 * kMiB;
  // Where the stages overlap, a call is cut into this many passes if it is long enough. All but
  // about one pass's time then hides behind the slowest stage.
  size_t hierarchy_passes = 12;

  // Calls on several buffers of one rank.

  // Host replicas are reduced, sent and copied out a chunk at a time, while it is in cache.
  size_t replica_chunk_bytes = 4 * kMiB;
  // A copy to several replicas goes in chunks that stay in L2, so that its source is read once.
  size_t replica_fan_out_bytes = 128 * kKiB;
  // The pinned memory for device replicas that a kernel cannot reach.
  size_t replica_copy_bytes = 16 * kMiB;
  // From this size, using every GPU's link saves more than the further launches and events cost.
  // Reasoned, and not measured.
  size_t replica_shard_bytes = 2 * kMiB;
  // Host buffers of a batch are packed into one allreduce of at most this size.
  size_t pack_bytes = 1 * kMiB;
  // From this size, copying a host buffer into a pack costs more than an allreduce of its own.
  size_t unpacked_bytes = 64 * kKiB;
  // Route `memory` works on a pack's buffers where they lie, if they have this size on average. For
  // smaller ones, a reduction of each costs more than two copies.
  size_t min_span_bytes = 512;

  // Route `peer`.

  // LL needs no fence but doubles the bytes, which pays while a rank receives at most this.
  size_t ll_bytes = 512 * kKiB;
  // The largest allreduce that LL runs in two shots, where each rank receives only shards.
  size_t ll_two_shot_bytes = 512 * kKiB;
  // Simple takes one shot, and saves a barrier, while a rank receives at most this.
  size_t simple_one_shot_bytes = 2 * kMiB;
  // Two ranks send as much in one shot as in zero-copy, with one barrier less. Above this size,
  // the copy through scratch memory costs more than that barrier.
  size_t two_rank_zero_copy_bytes = 1 * kMiB;
  // In a batch, each buffer costs its block a barrier. With more buffers to a block than this, of
  // less than that size on average, two more launches to pack them cost less.
  size_t batch_buffers_per_block = 4;
  size_t batch_buffer_bytes = 64 * kKiB;
  // Over PCIe a byte costs about this many times more, and a barrier does not. So the three limits
  // that trade bytes for barriers are divided by it. Reasoned, and not measured.
  size_t pcie_divisor = 8;
  // What one block sends in one step on a full GPU, so that all blocks' steps fit in the L2 cache.
  size_t block_step_bytes = 256 * kKiB;
  // The number of blocks that counts as a full GPU: about one for each multiprocessor.
  unsigned full_gpu_blocks = 128;
  // For a rank with a GPU to itself: meant to fill NVLink, and leave most of the GPU to the model.
  unsigned default_blocks = 32;

  // A block normalises its rows one after another. With more than this many, or with rows so few
  // and long that most blocks would idle, a norm kernel on the whole GPU is worth a second launch.
  size_t fused_norm_rows = 4;

  // Route `pinned`.

  // A rank's blocks, and its channels for a message. Each polls every rank across PCIe,
  unsigned pinned_blocks = 8;
  // so fewer ranks take more blocks, up to this many together.
  unsigned pinned_total_blocks = 64;
  // What each of `pinned_blocks` sends in one step at most; more blocks share the same bytes. It
  // bounds the pinned memory.
  size_t pinned_step_bytes = 256 * kKiB;
  // A block takes at least this many steps if it has the data, so that it reads while it writes.
  size_t pinned_steps = 4;
  // While a rank receives at most this, it polls every word, which saves a trip across PCIe.
  size_t pinned_polled_bytes = 8 * kKiB;
  // As `ll_bytes` and `simple_one_shot_bytes`.
  size_t pinned_ll_bytes = 32 * kKiB;
  size_t pinned_one_shot_bytes = 96 * kKiB;
  // A smaller call is bound by its barriers, and is not compressed.
  size_t pinned_compressed_bytes = 1 * kMiB;

  // Other device routes.

  // From this size a kernel is bound by memory bandwidth, and no longer by its launch.
  size_t long_kernel_bytes = 8 * kMiB;
  // CUDA runs a copy to the GPU of up to this size as a kernel, which needs a time slice.
  size_t kernel_copy_bytes = 1 * kKiB;
  // shared-gpu: each further rank adds a time slice to a copy within the GPU, so a bounce buffer
  // pays for this much more, up to `max_bounce_bytes`. Beyond that, PCIe is the slower way.
  size_t bounce_bytes_per_rank = 256 * kKiB;
  size_t max_bounce_bytes = 1 * kMiB;
  // staged: the largest chunk, which bounds the pinned memory.
  size_t staged_bytes = 4 * kMiB;
  // staged: a call is cut into this many chunks, so that copies and network overlap,
  size_t staged_chunks = 8;
  // unless they would be smaller than this, and no longer hide the cost of queueing them.
  size_t min_staged_bytes = 1 * kMiB;
  // staged: from this size, the GPU adds a reduce-scatter's inputs sooner than the host does.
  size_t gpu_reduce_bytes = 16 * kMiB;
  // It then gets a message from every host for each chunk. With more hosts, those are too small.
  int gpu_reduce_hosts = 8;

  // nccl: bounds the temporary copy of a call's input.
  size_t nccl_copy_bytes = 64 * kMiB;
  // An alltoall cuts that into at most this many parts, since smaller messages would be slow.
  int nccl_copy_parts = 64;

  // A background thread stays this long without work, which saves starting one for each call.
  std::chrono::milliseconds max_idle{1000};

  // Stripes for every rank, in place of as many as its cores allow. Only tests set it.
  int stripes = 0;
};

// Constant in the library. Tests shrink them, so that small buffers cross every boundary: see
// test_hooks.h.
extern const Thresholds& thresholds;

}  // namespace tutti
