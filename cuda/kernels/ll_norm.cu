// The fused norm for the fewest rows, as in decoding. One multiprocessor would take long to pass a
// whole row, so a cluster of blocks shares it.

#include "cuda/kernels/ll_sum.cuh"
#include "cuda/kernels/norm.h"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/primitives/tree_sums.cuh"

namespace tutti::cuda {
namespace {

constexpr unsigned kRowThreads = kNormStrideBytes / kLlWordBytes;
constexpr int kStrides = kMaxLlRowBytes / kNormStrideBytes;
static_assert(kRowThreads == kWarpSize * kWarpSize, "a lane takes the sum of each warp of a row");

// A thread has one word of each stride of its row. It:
//   1. sends them to every rank, and adds up all ranks' words and the residual;
//   2. adds up their squares with the other threads of the cluster;
//   3. stores the new residual and the output.
// A thread that gives up its wait takes NaN for its sum, which spreads to the whole row's output.
template <class E, int Ranks>
TUTTI_KERNEL void tutti_ll_norm(const __grid_constant__ CollArgs args,
                                const __grid_constant__ Peers peers,
                                const __grid_constant__ NormArgs norm) {
  const int ranks = Ranks == 2 ? 2 : args.shape.ranks;
  const unsigned bytes = norm.row_length * sizeof(typename E::Stored);
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned row = thread / kRowThreads * bytes;
  const auto for_each_word = [&](auto visit) {
#pragma unroll
    for (unsigned i = 0; i < kStrides; ++i) {
      const unsigned at = i * kNormStrideBytes + thread % kRowThreads * kLlWordBytes;
      // The first thread takes part even past the end of the row, for the sake of the slots.
      if (at < bytes || i + threadIdx.x == 0)
        visit(i, at, at < bytes ? min(bytes - at, kLlWordBytes) : 0);
    }
  };
  uint64_t own[kStrides] = {};
  uint64_t residual[kStrides] = {};
  uint64_t weights[kStrides] = {};
  join_cluster();
  pdl_wait();
  for_each_word([&](unsigned i, unsigned at, unsigned size) {
    own[i] = load_word(args.in + row + at, size);
    residual[i] = load_word(norm.residual + row + at, size);
    weights[i] = load_word(norm.weight + at, size);
  });
  BlockSync sync(args, peers);
  sync.begin_step();

  bool complete = !sync.has_given_up();
  uint64_t words[Ranks];
  for_each_word([&](unsigned i, unsigned /*at*/, unsigned /*size*/) {
    fill_words(words, own[i]);
    if (complete) send_to_all(sync, peers, ranks, words, i * blockDim.x + threadIdx.x);
  });
  Unpacked<E, uint64_t> squares{};
  for_each_word([&](unsigned i, unsigned /*at*/, unsigned /*size*/) {
    fill_words(words, own[i]);
    complete =
        complete && receive_from_all(sync, peers, ranks, words, i * blockDim.x + threadIdx.x);
    auto wide = widen<E>(complete ? sum_of<E>(ranks, words) : kNanBits);
    accumulate<E, Op::sum>(wide, widen<E>(residual[i]));
    residual[i] = narrow<E, uint64_t>(wide);
    wide = widen<E>(residual[i]);
    accumulate<E, Op::product>(wide, wide);
    accumulate<E, Op::sum>(squares, wide);
  });
  pdl_trigger();
  // Before the cluster meets: another block of it may wait for an overlapping replay's lock.
  sync.unlock(__syncthreads_and(complete) != 0);

  const float of_warp = add_in_warp<kWarpSize>(add_in_thread(squares));
  const float of_row = add_in_warp<kWarpSize>(gather_in_cluster(of_warp));
  const float factor = inverse_rms(of_row, norm.row_length, norm.epsilon);
  for_each_word([&](unsigned i, unsigned at, unsigned size) {
    auto wide = widen<E>(residual[i]);
    const auto weight = widen<E>(weights[i]);
#pragma unroll
    for (size_t k = 0; k < sizeof wide / sizeof(float); ++k)
      wide.items[k] = normalized(wide.items[k], factor, weight.items[k]);
    store_word(norm.residual + row + at, residual[i], size);
    store_word(norm.out + row + at, narrow<E, uint64_t>(wide), size);
  });
  signal_completion(args, *peers.control);
}

}  // namespace

bool load_ll_norm_kernels(int ranks) {
  bool has_clusters = true;
  for (const DataType type : {DataType::f32, DataType::f16, DataType::bf16}) {
    with_ll_sum_instance(type, ranks, [&](auto element, auto most) {
      constexpr auto kKernel = tutti_ll_norm<decltype(element), decltype(most)::value>;
      has_clusters &= KernelHandle(entry_of<kKernel>()).is_for_hopper();
    });
  }
  return has_clusters;
}

void launch_ll_norm(const CollArgs& args, const Peers& peers, const NormArgs& norm, unsigned blocks,
                    cudaStream_t stream) {
  const unsigned of_row = blocks / norm.rows;
  const Grid grid{blocks, true, !peers.on_one_gpu(), kRowThreads / of_row, of_row};
  with_ll_sum_instance(norm.type, args.shape.ranks, [&](auto element, auto most) {
    launch<tutti_ll_norm<decltype(element), decltype(most)::value>>(grid, stream, args, peers,
                                                                    norm);
  });
}

}  // namespace tutti::cuda
