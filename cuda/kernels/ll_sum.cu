// The commonest small call: an allreduce that sums floats.

#include "cuda/kernels/ll_sum.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

// One shot, for up to `Ranks` ranks. Each thread:
//   1. loads a word of the input, and sends it to every rank;
//   2. polls that word from every rank, and stores their sum in rank order.
template <class E, int Ranks>
TUTTI_KERNEL void tutti_ll_sum(const __grid_constant__ CollArgs args,
                               const __grid_constant__ Peers peers) {
  const int ranks = Ranks == 2 ? 2 : args.shape.ranks;
  const size_t at = (blockIdx.x * blockDim.x + threadIdx.x) * kLlWordBytes;
  const size_t bytes = Range::clip(args.shape.bytes, at, kLlWordBytes);
  // The first thread takes part even past the end of the data, for the sake of the slots.
  const bool takes_part = bytes > 0 || threadIdx.x == 0;
  pdl_wait();
  uint64_t own = load_word(args.in + at, bytes);
  BlockSync sync(args, peers);
  sync.begin_step();
  if (args.factor != 1) own = rescale<E>(own, args.factor);

  uint64_t words[Ranks];
  fill_words(words, own);
  bool complete = !sync.has_given_up();
  if (complete && takes_part) send_to_all(sync, peers, ranks, words);

  if (Ranks > 2 && complete && has_many_polls(args, peers))
    complete =
        __syncthreads_and(threadIdx.x != 0 || receive_from_all(sync, peers, ranks, words)) != 0;
  if (complete && takes_part) complete = receive_from_all(sync, peers, ranks, words);
  pdl_trigger();
  store_word(args.out + at, complete ? sum_of<E>(ranks, words) : kNanBits, bytes);
  sync.finish(complete, [] {});
}

// Two shots. A pass of a block takes a word from each thread for each rank, which owns that word.
// Each thread:
//   1. sends every rank the word that it owns, and polls its own word from every rank;
//   2. sends their sum to every rank, polls theirs, and stores them all in the output.
// Past the end of the data it still takes part, for the sake of the slots.
template <class E, int Ranks>
TUTTI_KERNEL void tutti_ll_sum_two_shot(const __grid_constant__ CollArgs args,
                                        const __grid_constant__ Peers peers) {
  const int ranks = Ranks == 2 ? 2 : args.shape.ranks;
  const auto bytes = static_cast<unsigned>(args.shape.bytes);
  const unsigned shard_bytes = blockDim.x * kLlWordBytes;
  unsigned start = blockIdx.x * ranks * shard_bytes;
  uint64_t words[Ranks];
  const auto for_each_word = [&](auto visit) {
#pragma unroll
    for (int owner = 0; owner < Ranks; ++owner) {
      const unsigned at = start + owner * shard_bytes + threadIdx.x * kLlWordBytes;
      visit(words[owner], at, owner < ranks && at < bytes ? min(bytes - at, kLlWordBytes) : 0);
    }
  };
  const auto load_input = [&] {
    for_each_word(
        [&](uint64_t& word, unsigned at, unsigned size) { word = load_word(args.in + at, size); });
  };
  pdl_wait();
  load_input();
  BlockSync sync(args, peers);

  bool complete = !sync.has_given_up();
  const auto swap_words = [&] {
    sync.begin_step();
    if (!complete) return;
    send_to_all(sync, peers, ranks, words);
    complete = receive_from_all(sync, peers, ranks, words);
  };
  for (;;) {
    if (args.factor != 1)
      for_each_word(
          [&](uint64_t& word, unsigned, unsigned) { word = rescale<E>(word, args.factor); });
    swap_words();
    pdl_trigger();
    fill_words(words, sum_of<E>(ranks, words));
    swap_words();
    for_each_word([&](uint64_t word, unsigned at, unsigned size) {
      store_word(args.out + at, complete ? word : kNanBits, size);
    });
    start += gridDim.x * ranks * shard_bytes;
    if (start >= bytes) break;
    load_input();
  }
  sync.finish(complete, [] {});
}

template <auto Kernel>
struct KernelTag {
  static constexpr auto kKernel = Kernel;
};

// Calls `visit` with the kernel for a call, as a KernelTag.
template <class Visit>
void with_kernel(DataType type, int ranks, bool two_shot, Visit visit) {
  with_ll_sum_instance(type, ranks, [&](auto element, auto most) {
    using E = decltype(element);
    if (two_shot) return visit(KernelTag<tutti_ll_sum_two_shot<E, decltype(most)::value>>());
    visit(KernelTag<tutti_ll_sum<E, decltype(most)::value>>());
  });
}

}  // namespace

void load_ll_sum_kernels(int ranks) {
  for (const DataType type : {DataType::f32, DataType::f16, DataType::bf16}) {
    for (const bool two_shot : {false, true})
      with_kernel(type, ranks, two_shot, [](auto tag) { load<decltype(tag)::kKernel>(); });
  }
}

void launch_ll_sum(const CollArgs& args, const Peers& peers, bool two_shot, unsigned blocks,
                   cudaStream_t stream) {
  const Grid grid = ll_grid(args, peers, two_shot, blocks);
  with_kernel(args.reduction.type, args.shape.ranks, two_shot,
              [&](auto tag) { launch<decltype(tag)::kKernel>(grid, stream, args, peers); });
}

}  // namespace tutti::cuda
