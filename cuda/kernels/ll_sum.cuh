#pragma once

// Sums of floats on all ranks, by the LL protocol. Type and rank count are fixed at compile time,
// which keeps the words in registers and the code short.

#include "cuda/kernels/ll.cuh"

namespace tutti::cuda {

// Sends each of the other ranks its one of `words`, to that `place` in the slot.
template <int Ranks>
__device__ __forceinline__ void send_to_all(const BlockSync& sync, const Peers& peers, int ranks,
                                            const uint64_t (&words)[Ranks],
                                            unsigned place = threadIdx.x) {
#pragma unroll
  for (int peer = 0; peer < Ranks; ++peer) {
    if (peer < ranks && peer != peers.rank)
      send_word(sync.ll_slot(peer, peers.rank) + place, words[peer], sync.flags());
  }
}

// In rank order, so that every rank gets the same bits.
template <class E, int Ranks>
__device__ __forceinline__ uint64_t sum_of(int ranks, const uint64_t (&words)[Ranks]) {
  auto total = widen<E>(words[0]);
#pragma unroll
  for (int source = 1; source < Ranks; ++source) {
    if (source < ranks) accumulate<E, Op::sum>(total, widen<E>(words[source]));
  }
  return narrow<E, uint64_t>(total);
}

// Polls one word from each of the other ranks. Returns false if the wait is given up.
template <int Ranks>
__device__ __forceinline__ bool receive_from_all(const BlockSync& sync, const Peers& peers,
                                                 int ranks, uint64_t (&words)[Ranks],
                                                 unsigned place = threadIdx.x) {
  return receive_words<Ranks>(sync, peers.rank, other_ranks(peers.rank, ranks), place,
                              [&](int source, uint64_t word) { words[source] = word; });
}

// Calls `visit` with the element type and the `Ranks` of the kernel for a call.
template <class Visit>
void with_ll_sum_instance(DataType type, int ranks, Visit visit) {
  const auto with_ranks = [&](auto element) {
    with_ll_ranks(ranks, [&](auto most) { visit(element, most); });
  };
  if (type == DataType::f32) return with_ranks(Element<DataType::f32, float>());
  if (type == DataType::f16) return with_ranks(Element<DataType::f16, uint16_t, float>());
  with_ranks(Element<DataType::bf16, uint16_t, float>());
}

}  // namespace tutti::cuda
