#pragma once

// Small calls on the `peer` route, with no fence: every 4 bytes of data travel with the step's flag
// in one 8-byte store, which arrives whole.
//
// One shot:  each thread loads 8 bytes, and stores them to every target; the block checks the
//            others' signatures; the thread polls its word from each source, and folds or copies.
// Two shots: an allreduce in two such steps. Each thread sends every rank a word of that rank's
//            share, folds a word of its own share, and sends the result to all.

#include "cuda/kernels/ll.h"
#include "cuda/kernels/primitives/block_sync.cuh"

namespace tutti::cuda {

// Up to 8 bytes at any address.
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

__device__ __forceinline__ void send_word(uint4* to, uint64_t word, uint32_t flag) {
  const uint64_t high = uint64_t{flag} << 32;
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(to),
               "l"(high | static_cast<uint32_t>(word)), "l"(high | word >> 32)
               : "memory");
}

__device__ __forceinline__ ulonglong2 peek(const uint4* from) {
  ulonglong2 halves;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(halves.x), "=l"(halves.y)
               : "l"(from)
               : "memory");
  return halves;
}

__device__ __noinline__ inline uint64_t scale_word(uint64_t word, DataType type, double factor) {
  return with_element(type, [&](auto element) { return rescale<decltype(element)>(word, factor); });
}

// `words` are a block apart.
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

// Fills `words` from the sources in the bit set `awaited`. All loads of a round are in flight at
// once.
__device__ __forceinline__ bool receive_words(const BlockSync& sync, int rank, unsigned awaited,
                                              uint64_t* words) {
  const uint4* slots = sync.words(rank, 0) + threadIdx.x;
  for (SpinGuard guard = sync.guard(); awaited != 0;) {
    ulonglong2 seen[kMaxLocalRanks] = {};
#pragma unroll
    for (int source = 0; source < kMaxLocalRanks; ++source) {
      if ((awaited >> source & 1) != 0) seen[source] = peek(slots + source * kThreads);
    }
#pragma unroll
    for (int source = 0; source < kMaxLocalRanks; ++source) {
      if (seen[source].x >> 32 != sync.flag() || seen[source].y >> 32 != sync.flag()) continue;
      words[source * kThreads] = seen[source].y << 32 | static_cast<uint32_t>(seen[source].x);
      awaited &= ~(1U << source);
    }
    if (awaited != 0 && !guard.keep_waiting(__ffs(awaited) - 1)) return false;
  }
  return true;
}

// Both return whether this thread has done all its part.
__device__ __forceinline__ bool ll_one_shot(const CollArgs& args, int rank, BlockSync& sync,
                                            uint64_t* words) {
  const CollShape g = shape_of(args);
  bool complete = true;

  for (size_t start = blockIdx.x * kThreads * 8; start < g.bytes;
       start += gridDim.x * kThreads * 8) {
    const size_t at = start + threadIdx.x * 8;
    const auto size = [&](int source, int target) {
      return g.is_source(source) && g.is_target(target)
                 ? Range::clip(g.length(source, target), at, 8)
                 : 0;
    };
    const auto input = [&](int target, size_t bytes) {
      const uint64_t word = load_word(args.in + g.in_offset(target) + at, bytes);
      return args.factor == 1 ? word : scale_word(word, args.reduction.type, args.factor);
    };
    const bool personal = g.to == Role::owner;
    const uint64_t common = personal ? 0 : input(0, size(rank, g.root));
    sync.begin_step();
    unsigned awaited = 0;
#pragma unroll 4
    for (int peer = 0; peer < g.ranks; ++peer) {
      if (peer != rank && size(peer, rank) > 0) awaited |= 1U << peer;
      const size_t bytes = size(rank, peer);
      if (bytes == 0) continue;
      const uint64_t word = personal ? input(peer, bytes) : common;
      if (peer == rank)
        words[rank * kThreads] = word;
      else
        send_word(sync.words(peer, rank) + threadIdx.x, word, sync.flag());
    }
    if (!sync.barrier(false)) return false;
    pdl_trigger();
    // A thread that gives up here goes on with the block, which gives up at its next meeting.
    complete &= receive_words(sync, rank, awaited, words);
    if (!complete) continue;

    if (g.reduces()) {
      if (const size_t bytes = size(rank, rank))
        store_word(args.out + at, reduce_words(words, g.ranks, args.reduction), bytes);
    } else {
      for (int source = 0; source < g.ranks; ++source) {
        store_word(args.out + g.out_offset(source) + at, words[source * kThreads],
                   size(source, rank));
      }
    }
  }
  return complete;
}

// The second step needs no meeting. Every thread trades words with every rank, past the end of the
// data too, and so learns that its place in their lanes is free.
__device__ __forceinline__ bool ll_two_shot(const CollArgs& args, int rank, BlockSync& sync,
                                            uint64_t* words) {
  const int ranks = args.shape.ranks;
  const unsigned others = ((1U << ranks) - 1) & ~(1U << rank);
  bool complete = true;
  for (size_t start = blockIdx.x * ranks * kThreads * 8; start < args.shape.bytes;
       start += gridDim.x * ranks * kThreads * 8) {
    const auto at = [&](int owner) { return start + (owner * kThreads + threadIdx.x) * 8; };
    const auto size = [&](int owner) { return Range::clip(args.shape.bytes, at(owner), 8); };
    sync.begin_step();
    uint64_t inputs[kMaxLocalRanks];
#pragma unroll
    for (int owner = 0; owner < kMaxLocalRanks; ++owner)
      inputs[owner] = owner < ranks ? load_word(args.in + at(owner), size(owner)) : 0;
#pragma unroll
    for (int owner = 0; owner < kMaxLocalRanks; ++owner) words[owner * kThreads] = inputs[owner];
#pragma unroll 1
    for (int owner = 0; owner < ranks; ++owner) {
      uint64_t& word = words[owner * kThreads];
      if (args.factor != 1) word = scale_word(word, args.reduction.type, args.factor);
      if (owner != rank) send_word(sync.words(owner, rank) + threadIdx.x, word, sync.flag());
    }
    if (!sync.barrier(false)) return false;
    pdl_trigger();
    complete &= receive_words(sync, rank, others, words);

    sync.begin_step();
    if (!complete) continue;
    const uint64_t total = words[rank * kThreads] = reduce_words(words, ranks, args.reduction);
#pragma unroll 1
    for (int peer = 0; peer < ranks; ++peer) {
      if (peer != rank) send_word(sync.words(peer, rank) + threadIdx.x, total, sync.flag());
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
