// The commonest small call, a sum of floats on all ranks, as one step of the LL protocol with no
// barrier. Type and rank count are fixed at compile time, which keeps the words in registers and
// the code short.
//
// The flags carry the signature, so a word from another call never counts. And every block gets
// words from every rank, which shows that those ranks have read the previous step's slots.

#include "cuda/kernels/ll.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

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
    const int late = __ffs(awaited) - 1;
    if (!guard.keep_waiting(late, guard.is_due() && sync.is_in_another_call(late))) return false;
  }
}

// For up to `Ranks` ranks. Each thread:
//   1. loads a word of the input, and sends it to every rank;
//   2. polls that word from every rank, and stores their sum in rank order.
template <DataType Type, int Ranks>
TUTTI_KERNEL void tutti_ll_sum(const __grid_constant__ CollArgs args,
                               const __grid_constant__ Peers peers) {
  using E = Element<Type, std::conditional_t<Type == DataType::f32, float, uint16_t>, float>;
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
  for (int peer = 0; peer < Ranks; ++peer) {
    words[peer] = own;
    if (peer < ranks && peer != peers.rank && takes_part)
      send_word(sync.ll_slot(peer, peers.rank) + threadIdx.x, own, sync.flags());
  }

  // Polls that cross PCIe hold up the very stores that they wait for. So if they would be many, the
  // block lets one thread wait.
  bool complete = true;
  if (Ranks > 2 && (ranks - 1) * args.shape.bytes > peers.max_polled_bytes)
    complete =
        __syncthreads_and(threadIdx.x != 0 || receive_from_all(sync, peers, ranks, words)) != 0;
  if (complete && takes_part) complete = receive_from_all(sync, peers, ranks, words);
  pdl_trigger();

  auto total = widen<E>(words[0]);
#pragma unroll
  for (int source = 1; source < Ranks; ++source) {
    if (source < ranks) accumulate<E, Op::sum>(total, widen<E>(words[source]));
  }
  store_word(args.out + at, complete ? narrow<E, uint64_t>(total) : kNanBits, bytes);
  sync.finish(true, [] {});
}

template <auto Kernel>
struct KernelTag {
  static constexpr auto kKernel = Kernel;
};

// These call `visit` with the kernel for a call, as a KernelTag.
template <DataType Type, class Visit>
void with_kernel(int ranks, Visit visit) {
  if (ranks == 2) return visit(KernelTag<tutti_ll_sum<Type, 2>>());
  if (ranks <= 4) return visit(KernelTag<tutti_ll_sum<Type, 4>>());
  visit(KernelTag<tutti_ll_sum<Type, kMaxLlRanks>>());
}

template <class Visit>
void with_kernel(DataType type, int ranks, Visit visit) {
  if (type == DataType::f32) return with_kernel<DataType::f32>(ranks, visit);
  if (type == DataType::f16) return with_kernel<DataType::f16>(ranks, visit);
  with_kernel<DataType::bf16>(ranks, visit);
}

}  // namespace

void load_ll_sum_kernels(int ranks) {
  for (const DataType type : {DataType::f32, DataType::f16, DataType::bf16})
    with_kernel(type, ranks, [](auto tag) { load<decltype(tag)::kKernel>(); });
}

void launch_ll_sum(const CollArgs& args, const Peers& peers, unsigned blocks, cudaStream_t stream) {
  const size_t warps = (args.shape.bytes - 1) / (size_t{blocks} * 32 * kLlWordBytes) + 1;
  const Grid grid{blocks, true, !peers.on_one_gpu(), static_cast<unsigned>(32 * warps)};
  with_kernel(args.reduction.type, args.shape.ranks,
              [&](auto tag) { launch<decltype(tag)::kKernel>(grid, stream, args, peers); });
}

}  // namespace tutti::cuda
