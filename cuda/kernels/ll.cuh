#pragma once

// The LL (low-latency) protocol, as in NCCL. A word of 8 bytes travels as two halves, each with 4
// bytes of data and a 4-byte flag of the step. An 8-byte store arrives whole, so a receiver that
// sees the flag has the data too. That saves the fence between data and flag, and costs half the
// bandwidth.
//
// `words` is a thread's staging area in shared memory: the word for rank r is
// `words[r * kThreads]`.

#include "cuda/kernels/ll.h"
#include "cuda/kernels/primitives/block_sync.cuh"

namespace tutti::cuda {

static_assert(kMaxLlRanks < 32, "a set of ranks is a 32-bit mask, made from 1U << ranks");

// These two access up to 8 bytes of a user's buffer, at any alignment.
__device__ __forceinline__ uint64_t load_word(const std::byte* from, size_t bytes) {
  if (bytes == 8 && reinterpret_cast<uintptr_t>(from) % 8 == 0)
    return *reinterpret_cast<const uint64_t*>(from);
  uint64_t word = 0;
#pragma unroll
  for (size_t i = 0; i < 8; ++i) word |= i < bytes ? static_cast<uint64_t>(from[i]) << 8 * i : 0;
  return word;
}

__device__ __forceinline__ void store_word(std::byte* to, uint64_t word, size_t bytes) {
  if (bytes == 8 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
    *reinterpret_cast<uint64_t*>(to) = word;
    return;
  }
  for (size_t i = 0; i < bytes; ++i) to[i] = static_cast<std::byte>(word >> 8 * i);
}

// A relaxed store: each half's flag publishes the data in that half, and nothing else.
__device__ __forceinline__ void send_word(uint4* to, uint64_t word, uint2 flags) {
  jitter();
  store_halves(to, {uint64_t{flags.x} << 32 | static_cast<uint32_t>(word),
                    uint64_t{flags.y} << 32 | word >> 32});
}

__device__ __forceinline__ bool has_arrived(ulonglong2 halves, uint2 flags) {
  return halves.x >> 32 == flags.x && halves.y >> 32 == flags.y;
}
__device__ __forceinline__ uint64_t word_in(ulonglong2 halves) {
  return halves.y << 32 | static_cast<uint32_t>(halves.x);
}

__device__ __noinline__ inline uint64_t scale_word(uint64_t word, DataType type, double factor) {
  return with_element(type, [&](auto element) { return rescale<decltype(element)>(word, factor); });
}

// Reduces the words of ranks [0, count) in rank order, so that every rank gets the same bits.
__device__ __noinline__ inline uint64_t reduce_words(const uint64_t* words, int count,
                                                     const Reduction& reduction) {
  return with_element(reduction.type, [&](auto element) {
    using E = decltype(element);
    auto total = widen<E>(words[0]);
    with_op<E>(reduction.op, [&](auto op) {
#pragma unroll 1
      for (int i = 1; i < count; ++i)
        accumulate<E, decltype(op)::kOp>(total, widen<E>(words[i * kThreads]));
    });
    bool overflows = false;
    const uint64_t result = finish<E, uint64_t>(total, reduction, overflows);
    if constexpr (E::kFloat) {
      if (overflows)
        return average_finitely<E, uint64_t>(count, reduction,
                                             [&](int i) { return words[i * kThreads]; });
    }
    return result;
  });
}

// Polls this thread's word from each rank in the mask `awaited`, and puts the data in `words`. Each
// pass issues all its loads before it tests any, so that their latencies overlap. Returns false if
// the wait is given up.
__device__ __forceinline__ bool receive_words(const BlockSync& sync, int rank, unsigned awaited,
                                              uint64_t* words) {
  const uint4* slots = sync.ll_slot(rank, 0) + threadIdx.x;
  for (SpinGuard guard = sync.guard(); awaited != 0;) {
    jitter();
    // Each half may still be from an earlier step.
    ulonglong2 seen[kMaxLlRanks] = {};
#pragma unroll
    for (int source = 0; source < kMaxLlRanks; ++source) {
      if ((awaited >> source & 1) != 0) seen[source] = load_halves(slots + source * kThreads);
    }
#pragma unroll
    for (int source = 0; source < kMaxLlRanks; ++source) {
      if (!has_arrived(seen[source], sync.flags())) continue;
      words[source * kThreads] = word_in(seen[source]);
      awaited &= ~(1U << source);
    }
    if (awaited != 0 && !guard.keep_waiting(__ffs(awaited) - 1)) return false;
  }
  return true;
}

// Any collective, in one step for each chunk:
//   1. each thread loads a word of the input, and sends it to every target;
//   2. the block runs the barrier, which compares signatures and frees the last step's slots;
//   3. each thread polls its word from every source, and reduces or copies them to the output.
// Returns false if this thread has given up.
__device__ __forceinline__ bool ll_one_shot(const CollArgs& args, int rank, BlockSync& sync,
                                            uint64_t* words) {
  const CollShape shape = shape_of(args);
  bool complete = true;

  for (size_t start = blockIdx.x * kLlChunkBytes; start < shape.bytes;
       start += gridDim.x * kLlChunkBytes) {
    const size_t at = start + threadIdx.x * kLlWordBytes;
    // How many bytes of this thread's word go from `source` to `target`.
    const auto size = [&](int source, int target) -> size_t {
      if (!shape.is_source(source) || !shape.is_target(target)) return 0;
      return Range::clip(shape.length(source, target), at, kLlWordBytes);
    };
    const auto input = [&](int target, size_t bytes) {
      const uint64_t word = load_word(args.in + shape.in_offset(target) + at, bytes);
      return args.factor == 1 ? word : scale_word(word, args.reduction.type, args.factor);
    };
    // Either each target gets its own part of the input, or one load serves all targets.
    const bool scatters = shape.to == Role::owner;
    const uint64_t common = scatters ? 0 : input(0, size(rank, shape.root));
    sync.begin_step();
    unsigned awaited = 0;
#pragma unroll 4
    for (int peer = 0; peer < shape.ranks; ++peer) {
      if (peer != rank && size(peer, rank) > 0) awaited |= 1U << peer;
      const size_t bytes = size(rank, peer);
      if (bytes == 0) continue;
      const uint64_t word = scatters ? input(peer, bytes) : common;
      if (peer == rank)
        words[rank * kThreads] = word;
      else
        send_word(sync.ll_slot(peer, rank) + threadIdx.x, word, sync.flags());
    }
    if (!sync.barrier(false)) return false;
    pdl_trigger();
    // A thread that gives up here stays in the loop, since the barrier needs all threads.
    complete &= receive_words(sync, rank, awaited, words);
    if (!complete) continue;

    if (shape.reduces()) {
      if (const size_t bytes = size(rank, rank))
        store_word(args.out + at, reduce_words(words, shape.ranks, args.reduction), bytes);
    } else {
      for (int source = 0; source < shape.ranks; ++source) {
        store_word(args.out + shape.out_offset(source) + at, words[source * kThreads],
                   size(source, rank));
      }
    }
  }
  return complete;
}

// An allreduce as a reduce-scatter and an allgather. A block takes one chunk for each rank, that
// rank's shard, through two steps:
//   1. each thread sends every rank a word of that rank's shard, and the block runs the barrier;
//   2. each thread reduces a word of this rank's shard, sends the result to every rank, and stores
//      all ranks' results in the output.
// The second step needs no barrier. A thread exchanges words with every rank, even past the end of
// the data, and a word's arrival shows that its sender has read the previous step's.
// Returns false if this thread has given up.
__device__ __forceinline__ bool ll_two_shot(const CollArgs& args, int rank, BlockSync& sync,
                                            uint64_t* words) {
  const int ranks = args.shape.ranks;
  const unsigned others = ((1U << ranks) - 1) & ~(1U << rank);
  bool complete = true;
  for (size_t start = blockIdx.x * ranks * kLlChunkBytes; start < args.shape.bytes;
       start += gridDim.x * ranks * kLlChunkBytes) {
    const auto at = [&](int owner) {
      return start + (owner * kThreads + threadIdx.x) * kLlWordBytes;
    };
    const auto size = [&](int owner) {
      return Range::clip(args.shape.bytes, at(owner), kLlWordBytes);
    };
    sync.begin_step();
    // Through registers, so that all loads are in flight at once.
    uint64_t inputs[kMaxLlRanks];
#pragma unroll
    for (int owner = 0; owner < kMaxLlRanks; ++owner)
      inputs[owner] = owner < ranks ? load_word(args.in + at(owner), size(owner)) : 0;
#pragma unroll
    for (int owner = 0; owner < kMaxLlRanks; ++owner) words[owner * kThreads] = inputs[owner];
#pragma unroll 1
    for (int owner = 0; owner < ranks; ++owner) {
      uint64_t& word = words[owner * kThreads];
      if (args.factor != 1) word = scale_word(word, args.reduction.type, args.factor);
      if (owner != rank) send_word(sync.ll_slot(owner, rank) + threadIdx.x, word, sync.flags());
    }
    if (!sync.barrier(false)) return false;
    pdl_trigger();
    complete &= receive_words(sync, rank, others, words);

    sync.begin_step();
    if (!complete) continue;
    const uint64_t total = words[rank * kThreads] = reduce_words(words, ranks, args.reduction);
#pragma unroll 1
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != rank) send_word(sync.ll_slot(peer, rank) + threadIdx.x, total, sync.flags());
    }
    complete &= receive_words(sync, rank, others, words);
    if (!complete) continue;
#pragma unroll 1
    for (int owner = 0; owner < ranks; ++owner)
      store_word(args.out + at(owner), words[owner * kThreads], size(owner));
  }
  return complete;
}

}  // namespace tutti::cuda
