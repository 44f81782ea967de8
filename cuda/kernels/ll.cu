// Small collectives of any kind, type and operation. A thread keeps its words in shared memory,
// where they can be indexed by a rank that is known only at run time.

#include "cuda/kernels/ll.cuh"
#include "cuda/kernels/primitives/launch.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

// CUDA allows a block 48 KiB of static shared memory.
static_assert(kMaxLlRanks * kLlChunkBytes <= 48 * 1024, "the words hold a chunk from each rank");

// This thread's word for rank r is `words[r * kThreads]`. No other thread uses it.
__device__ __forceinline__ uint64_t* words_of_thread() {
  __shared__ uint64_t words[kMaxLlRanks * kThreads];
  return words + threadIdx.x;
}

__device__ __noinline__ uint64_t scale_word(uint64_t word, DataType type, double factor) {
  return with_element(type, [&](auto element) { return rescale<decltype(element)>(word, factor); });
}

// Reduces the words of ranks [0, count) in rank order, so that every rank gets the same bits.
__device__ __noinline__ uint64_t reduce_words(const uint64_t* words, int count,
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

__device__ __forceinline__ uint64_t scaled(const CollArgs& args, uint64_t word) {
  return args.factor == 1 ? word : scale_word(word, args.reduction.type, args.factor);
}

template <int Ranks>
__device__ __forceinline__ bool receive(const BlockSync& sync, int rank, unsigned awaited,
                                        uint64_t* words) {
  return receive_words<Ranks>(sync, rank, awaited, threadIdx.x,
                              [&](int source, uint64_t word) { words[source * kThreads] = word; });
}

// Ends a kernel whose blocks take every gridDim.x-th chunk. If a wait was given up, it fills those
// chunks of the output with NaN.
__device__ __forceinline__ void finish_chunks(const CollArgs& args, int rank, const BlockSync& sync,
                                              size_t chunk_bytes, bool complete) {
  sync.finish(complete, [&] {
    for (size_t at = blockIdx.x * chunk_bytes; at < args.shape.bytes; at += gridDim.x * chunk_bytes)
      poison_output(args, rank, {at, chunk_bytes});
  });
}

// What a thread swaps with each rank in a pass of tutti_ll. It depends on no memory, so the first
// is worked out while the stream's previous kernel still runs.
template <int Ranks>
struct WordPlan {
  size_t offsets[Ranks];  // By rank: of this thread's word in that rank's part.
  unsigned sent = 0;      // By rank, in 4 bits: how many bytes of the word go there,
  unsigned received = 0;  // and how many come from there.
  unsigned targets = 0;   // These two are masks of other ranks.
  unsigned sources = 0;

  __device__ __forceinline__ WordPlan(const CollShape& shape, int rank, unsigned at) {
    const auto size = [&](int source, int target) -> unsigned {
      if (!shape.is_source(source) || !shape.is_target(target)) return 0;
      return Range::clip(shape.length(source, target), at, kLlWordBytes);
    };
#pragma unroll
    for (int peer = 0; peer < Ranks; ++peer) {
      offsets[peer] = at;
      if (peer >= shape.ranks) continue;
      if (shape.has_parts()) offsets[peer] += shape.part(peer).begin;
      sent |= size(rank, peer) << 4 * peer;
      received |= size(peer, rank) << 4 * peer;
      // The first thread swaps words with every rank, data or none, for the sake of the slots.
      if (peer != rank && (threadIdx.x == 0 || bytes_to(peer) > 0)) targets |= 1U << peer;
      if (peer != rank && (threadIdx.x == 0 || bytes_from(peer) > 0)) sources |= 1U << peer;
    }
  }
  __device__ unsigned bytes_to(int peer) const { return sent >> 4 * peer & 15; }
  __device__ unsigned bytes_from(int peer) const { return received >> 4 * peer & 15; }
};

// Any collective of up to `Ranks` ranks, in one step for each chunk. Each thread:
//   1. loads a word of the input, and sends it to every target;
//   2. polls its word from every source, and reduces or copies them to the output.
template <int Ranks>
TUTTI_KERNEL void tutti_ll(const __grid_constant__ CollArgs args,
                           const __grid_constant__ Peers peers) {
  const CollShape shape = shape_of(args);
  const int rank = peers.rank;
  const unsigned chunk_bytes = blockDim.x * kLlWordBytes;
  uint64_t* words = words_of_thread();
  unsigned start = blockIdx.x * chunk_bytes;
  unsigned at = start + threadIdx.x * kLlWordBytes;
  WordPlan<Ranks> plan(shape, rank, at);
  uint64_t inputs[Ranks];
  // Either each target gets its own part of the input, or one load serves all targets.
  const auto load_input = [&] {
    if (shape.to != Role::owner)
      return fill_words(inputs, load_word(args.in + at, plan.bytes_to(shape.root)));
#pragma unroll
    for (int peer = 0; peer < Ranks; ++peer)
      inputs[peer] = load_word(args.in + plan.offsets[peer], plan.bytes_to(peer));
  };
  pdl_wait();
  load_input();  // In flight while the block takes its lock.
  BlockSync sync(args, peers);

  bool complete = !sync.has_given_up();
  while (complete) {
    sync.begin_step();
#pragma unroll
    for (int peer = 0; peer < Ranks; ++peer) {
      const uint64_t word = words[peer * kThreads] = scaled(args, inputs[peer]);
      if ((plan.targets >> peer & 1) != 0)
        send_word(sync.ll_slot(peer, rank) + threadIdx.x, word, sync.flags());
    }
    const auto receive_all = [&] { return receive<Ranks>(sync, rank, plan.sources, words); };
    if (Ranks > 2 && has_many_polls(args, peers))
      complete = __syncthreads_and(threadIdx.x != 0 || receive_all()) != 0;
    complete = complete && receive_all();
    if (plan.sources == other_ranks(rank, shape.ranks)) pdl_trigger();

    if (complete && shape.reduces()) {
      if (const unsigned bytes = plan.bytes_from(rank))
        store_word(args.out + at, reduce_words(words, shape.ranks, args.reduction), bytes);
    } else if (complete) {
#pragma unroll
      for (int peer = 0; peer < Ranks; ++peer) {
        if (const unsigned bytes = plan.bytes_from(peer))
          store_word(args.out + (shape.from == Role::owner ? plan.offsets[peer] : at),
                     words[peer * kThreads], bytes);
      }
    }
    start += gridDim.x * chunk_bytes;
    if (start >= shape.bytes) break;
    at = start + threadIdx.x * kLlWordBytes;
    plan = {shape, rank, at};
    load_input();
    // No thread sends before the first has heard from every rank, and all have read their words.
    complete = __syncthreads_and(complete) != 0;
  }
  finish_chunks(args, rank, sync, chunk_bytes, complete);
}

// An allreduce as a reduce-scatter and an allgather. A block's chunk has a shard for each rank.
// Each thread:
//   1. sends every rank a word of that rank's shard, and polls its own shard's from every rank;
//   2. sends every rank their reduction, polls theirs, and stores them all in the output.
// Past the end of the data it still takes part, for the sake of the slots.
TUTTI_KERNEL void tutti_ll_two_shot(const __grid_constant__ CollArgs args,
                                    const __grid_constant__ Peers peers) {
  const int rank = peers.rank;
  const int ranks = args.shape.ranks;
  const unsigned chunk_bytes = ranks * blockDim.x * kLlWordBytes;
  uint64_t* words = words_of_thread();
  size_t start = blockIdx.x * chunk_bytes;
  const auto at = [&](int owner) {
    return start + (owner * blockDim.x + threadIdx.x) * kLlWordBytes;
  };
  const auto size = [&](int owner) {
    return Range::clip(args.shape.bytes, at(owner), kLlWordBytes);
  };
  // Through registers, so that all loads are in flight at once.
  uint64_t inputs[kMaxLlRanks];
  const auto load_input = [&] {
#pragma unroll
    for (int owner = 0; owner < kMaxLlRanks; ++owner)
      inputs[owner] = owner < ranks ? load_word(args.in + at(owner), size(owner)) : 0;
  };
  pdl_wait();
  load_input();
  BlockSync sync(args, peers);

  bool complete = !sync.has_given_up();
  const auto swap_words = [&](auto word_for) {
    sync.begin_step();
    if (!complete) return;
#pragma unroll 1
    for (int peer = 0; peer < ranks; ++peer) {
      const uint64_t word = words[peer * kThreads] = word_for(peer);
      if (peer != rank) send_word(sync.ll_slot(peer, rank) + threadIdx.x, word, sync.flags());
    }
    complete = receive<kMaxLlRanks>(sync, rank, other_ranks(rank, ranks), words);
  };
  for (;;) {
#pragma unroll
    for (int owner = 0; owner < kMaxLlRanks; ++owner) words[owner * kThreads] = inputs[owner];
    swap_words([&](int owner) { return scaled(args, words[owner * kThreads]); });
    pdl_trigger();
    const uint64_t total = reduce_words(words, ranks, args.reduction);
    swap_words([&](int /*peer*/) { return total; });
#pragma unroll 1
    for (int owner = 0; owner < ranks && complete; ++owner)
      store_word(args.out + at(owner), words[owner * kThreads], size(owner));
    start += gridDim.x * chunk_bytes;
    if (start >= args.shape.bytes) break;
    load_input();
  }
  finish_chunks(args, rank, sync, chunk_bytes, complete);
}

}  // namespace

void load_ll_kernels(int ranks) {
  with_ll_ranks(ranks,
                [](auto most) { load<tutti_ll<decltype(most)::value>, tutti_ll_two_shot>(); });
}

void launch_ll(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
               cudaStream_t stream) {
  const Grid grid = ll_grid(args, peers, two_shot, blocks);
  if (two_shot) return launch<tutti_ll_two_shot>(grid, stream, args, peers);
  with_ll_ranks(args.shape.ranks, [&](auto most) {
    launch<tutti_ll<decltype(most)::value>>(grid, stream, args, peers);
  });
}

}  // namespace tutti::cuda
