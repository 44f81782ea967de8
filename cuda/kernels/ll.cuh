#pragma once

// The LL (low-latency) protocol, as in NCCL. A word of 8 bytes travels as two halves, each with 4
// bytes of data and a 4-byte flag of the step. An 8-byte store arrives whole, so a receiver that
// sees the flag has the data too. That saves the fence between data and flag, and costs half the
// bandwidth.
//
// It needs no barrier either. The flags carry the signature, so a word from another call never
// counts. And in each step a block gets a word from every rank, which shows that those ranks have
// read the previous step's slots.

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

template <int Ranks>
__device__ __forceinline__ void fill_words(uint64_t (&words)[Ranks], uint64_t value) {
#pragma unroll
  for (uint64_t& word : words) word = value;
}

// As a mask.
__device__ __forceinline__ unsigned other_ranks(int rank, int ranks) {
  return ((1U << ranks) - 1) & ~(1U << rank);
}

// Polls the word at `place` in the slot of each rank in the mask `awaited`, which are all below
// `Ranks`, and calls `keep(source, word)`. Each pass issues all its loads before it tests any, so
// that their latencies overlap. Returns false if the wait is given up.
template <int Ranks, class Keep>
__device__ __forceinline__ bool receive_words(const BlockSync& sync, int rank, unsigned awaited,
                                              unsigned place, Keep keep) {
  const uint4* slots = sync.ll_slot(rank, 0) + place;
  const uint2 flags = sync.flags();
  for (SpinGuard guard = sync.guard();;) {
    jitter();
    // Each half may still be from an earlier step.
    ulonglong2 seen[Ranks] = {};
#pragma unroll
    for (int source = 0; source < Ranks; ++source) {
      if ((awaited >> source & 1) != 0) seen[source] = load_halves(slots + source * kThreads);
    }
#pragma unroll
    for (int source = 0; source < Ranks; ++source) {
      if (!has_arrived(seen[source], flags)) continue;
      keep(source, word_in(seen[source]));
      awaited &= ~(1U << source);
    }
    if (awaited == 0) return true;
    const int late = __ffs(awaited) - 1;
    if (!guard.keep_waiting(late, guard.is_due() && sync.is_in_another_call(late))) return false;
  }
}

// Polls that cross PCIe hold up the very stores that they wait for. So if they would be many, a
// block lets its first thread wait before the others start.
__device__ __forceinline__ bool has_many_polls(const CollArgs& args, const Peers& peers) {
  return args.shape.ranks > 2 && (args.shape.ranks - 1) * args.shape.bytes > peers.max_polled_bytes;
}

// Each thread takes a word in a pass, or in two shots a word for each rank. This is the grid with
// the fewest passes that `blocks` allow, and the fewest warps for those.
inline Grid ll_grid(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks) {
  const size_t bytes_per_warp =
      size_t{blocks} * (two_shot ? args.shape.ranks : 1) * 32 * kLlWordBytes;
  const size_t passes = (args.shape.bytes - 1) / (bytes_per_warp * (kThreads / 32)) + 1;
  const size_t warps = (args.shape.bytes - 1) / (bytes_per_warp * passes) + 1;
  return {blocks, true, !peers.on_one_gpu(), static_cast<unsigned>(32 * warps)};
}

// Kernels are compiled for up to 2, 4 and kMaxLlRanks ranks, and unroll their loops over them.
// Calls `visit` with the first of those that is enough.
template <class Visit>
void with_ll_ranks(int ranks, Visit visit) {
  if (ranks == 2) return visit(std::integral_constant<int, 2>());
  if (ranks <= 4) return visit(std::integral_constant<int, 4>());
  visit(std::integral_constant<int, kMaxLlRanks>());
}

}  // namespace tutti::cuda
