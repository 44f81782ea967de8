// The commonest small call, a sum of floats on all ranks, by the LL protocol with no barrier. Type
// and rank count are fixed at compile time, which keeps the words in registers and the code short.
//
// The flags carry the signature, so a word from another call never counts. And every block gets
// words from every rank, which shows that those ranks have read the previous step's slots.

#include "cuda/kernels/ll.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

template <DataType Type>
using FloatElement =
    Element<Type, std::conditional_t<Type == DataType::f32, float, uint16_t>, float>;

// Sends each of the other ranks its one of `words`.
template <int Ranks>
__device__ __forceinline__ void send_to_all(const BlockSync& sync, const Peers& peers, int ranks,
                                            const uint64_t (&words)[Ranks]) {
#pragma unroll
  for (int peer = 0; peer < Ranks; ++peer) {
    if (peer < ranks && peer != peers.rank)
      send_word(sync.ll_slot(peer, peers.rank) + threadIdx.x, words[peer], sync.flags());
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
                                                 int ranks, uint64_t (&words)[Ranks]) {
  const uint4* slots = sync.ll_slot(peers.rank, 0) + threadIdx.x;
  const uint2 flags = sync.flags();
  unsigned awaited = ((1U << ranks) - 1) & ~(1U << peers.rank);
  for (SpinGuard guard = sync.guard();;) {
    jitter();
    ulonglong2 seen[Ranks] = {};
#pragma unroll
    for (int source = 0; source < Ranks; ++source) {
      if ((awaited >> source & 1) != 0) seen[source] = load_halves(slots + source * kThreads);
    }
#pragma unroll
    for (int source = 0; source < Ranks; ++source) {
      if (!has_arrived(seen[source], flags)) continue;
      words[source] = word_in(seen[source]);
      awaited &= ~(1U << source);
    }
    if (awaited == 0) return true;
    if (!keep_waiting_for_word(sync, guard, __ffs(awaited) - 1)) return false;
  }
}

// One shot, for up to `Ranks` ranks. Each thread:
//   1. loads a word of the input, and sends it to every rank;
//   2. polls that word from every rank, and stores their sum in rank order.
template <DataType Type, int Ranks>
TUTTI_KERNEL void tutti_ll_sum(const __grid_constant__ CollArgs args,
                               const __grid_constant__ Peers peers) {
  using E = FloatElement<Type>;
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
#pragma unroll
  for (uint64_t& word : words) word = own;
  if (takes_part) send_to_all(sync, peers, ranks, words);

  // Polls that cross PCIe hold up the very stores that they wait for. So if they would be many, the
  // block lets one thread wait.
  bool complete = true;
  if (Ranks > 2 && (ranks - 1) * args.shape.bytes > peers.max_polled_bytes)
    complete =
        __syncthreads_and(threadIdx.x != 0 || receive_from_all(sync, peers, ranks, words)) != 0;
  if (complete && takes_part) complete = receive_from_all(sync, peers, ranks, words);
  pdl_trigger();
  store_word(args.out + at, complete ? sum_of<E>(ranks, words) : kNanBits, bytes);
  sync.finish(true, [] {});
}

// Two shots. A pass of a block takes a word from each thread for each rank, which owns that word.
// Each thread:
//   1. sends every rank the word that it owns, and polls its own word from every rank;
//   2. sends their sum to every rank, polls theirs, and stores them all in the output.
// Past the end of the data it still takes part, for the sake of the slots.
template <DataType Type, int Ranks>
TUTTI_KERNEL void tutti_ll_sum_two_shot(const __grid_constant__ CollArgs args,
                                        const __grid_constant__ Peers peers) {
  using E = FloatElement<Type>;
  const int ranks = args.shape.ranks;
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

  bool complete = true;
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
    const uint64_t total = sum_of<E>(ranks, words);
    for_each_word([&](uint64_t& word, unsigned, unsigned) { word = total; });
    swap_words();
    for_each_word([&](uint64_t word, unsigned at, unsigned size) {
      store_word(args.out + at, complete ? word : kNanBits, size);
    });
    start += gridDim.x * ranks * shard_bytes;
    if (start >= bytes) break;
    load_input();
  }
  sync.finish(true, [] {});
}

template <auto Kernel>
struct KernelTag {
  static constexpr auto kKernel = Kernel;
};

// These call `visit` with the kernel for a call, as a KernelTag.
template <DataType Type, class Visit>
void with_kernel(int ranks, bool two_shot, Visit visit) {
  if (two_shot && ranks <= 4) return visit(KernelTag<tutti_ll_sum_two_shot<Type, 4>>());
  if (two_shot) return visit(KernelTag<tutti_ll_sum_two_shot<Type, kMaxLlRanks>>());
  if (ranks == 2) return visit(KernelTag<tutti_ll_sum<Type, 2>>());
  if (ranks <= 4) return visit(KernelTag<tutti_ll_sum<Type, 4>>());
  visit(KernelTag<tutti_ll_sum<Type, kMaxLlRanks>>());
}

template <class Visit>
void with_kernel(DataType type, int ranks, bool two_shot, Visit visit) {
  if (type == DataType::f32) return with_kernel<DataType::f32>(ranks, two_shot, visit);
  if (type == DataType::f16) return with_kernel<DataType::f16>(ranks, two_shot, visit);
  with_kernel<DataType::bf16>(ranks, two_shot, visit);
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
  // The fewest passes that the blocks allow, and the fewest warps for those.
  const size_t bytes_per_warp =
      size_t{blocks} * (two_shot ? args.shape.ranks : 1) * 32 * kLlWordBytes;
  const size_t passes = (args.shape.bytes - 1) / (bytes_per_warp * (kThreads / 32)) + 1;
  const size_t warps = (args.shape.bytes - 1) / (bytes_per_warp * passes) + 1;
  const Grid grid{blocks, true, !peers.on_one_gpu(), static_cast<unsigned>(32 * warps)};
  with_kernel(args.reduction.type, args.shape.ranks, two_shot,
              [&](auto tag) { launch<decltype(tag)::kKernel>(grid, stream, args, peers); });
}

}  // namespace tutti::cuda
