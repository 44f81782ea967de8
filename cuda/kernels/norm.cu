#include "cuda/kernels/norm.h"
#include "cuda/kernels/primitives/packs.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/primitives/tree_sums.cuh"
#include "cuda/kernels/simple.cuh"

namespace tutti::cuda {
namespace {

static_assert(kNormStrideBytes == kThreads * kPackBytes, "a thread has one pack of each stride");

// The tree over all threads' sums. All threads of a block call it, and get the result. Consecutive
// calls must differ in `parity`, since a warp may still read the last one's sums.
template <int N>
__device__ __forceinline__ float add_in_block(Array<float, N> sums, unsigned parity) {
  __shared__ float of_warps[2][kWarps];
  const float of_warp = add_in_warp<kWarpSize>(add_in_thread(sums));
  if (threadIdx.x % kWarpSize == 0) of_warps[parity][threadIdx.x / kWarpSize] = of_warp;
  __syncthreads();
  return add_in_warp<kWarps>(of_warps[parity][threadIdx.x % kWarps]);
}

// A block's share of the rows. The usual case saves a 64-bit division.
__device__ __forceinline__ Range rows_of_block(const NormArgs& norm) {
  if (norm.rows == gridDim.x) return {blockIdx.x, 1};
  return Range{0, norm.rows}.shard(blockIdx.x, gridDim.x, 1);
}

__device__ __forceinline__ size_t row_bytes_of(const NormArgs& norm) {
  return norm.row_length * size_of(norm.type);
}

// All threads of a block call it. `sum_at(row, at)` gives the pack of the ranks' sum at byte `at`
// of that row. A thread's first pack stays in registers, and any others are read again.
// `Offset` holds a row's bytes.
template <class E, class Offset, class SumAt>
__device__ __forceinline__ void normalize_rows(const NormArgs& norm, Range rows, SumAt sum_at) {
  const Offset bytes = row_bytes_of(norm);
  const Offset first = threadIdx.x * kPackBytes;
  const uint4 first_weights =
      first < bytes ? load_pack(norm.weight + first, bytes - first) : uint4{};
#pragma unroll 1
  for (size_t row = rows.begin; row < rows.begin + rows.size; ++row) {
    std::byte* residual = norm.residual + row * bytes;
    Unpacked<E, uint4> squares{};
    uint4 first_x{};
#pragma unroll 1
    for (Offset at = first; at < bytes; at += kNormStrideBytes) {
      const uint4 before = load_pack(residual + at, bytes - at);
      auto wide = widen<E>(sum_at(row, at));
      accumulate<E, Op::sum>(wide, widen<E>(before));
      const uint4 x = narrow<E, uint4>(wide);
      store_pack(residual + at, x, bytes - at);
      if (at == first) first_x = x;
      wide = widen<E>(x);
      accumulate<E, Op::product>(wide, wide);
      accumulate<E, Op::sum>(squares, wide);
    }
    const float factor = inverse_rms(add_in_block(squares, row % 2), norm.row_length, norm.epsilon);
#pragma unroll 1
    for (Offset at = first; at < bytes; at += kNormStrideBytes) {
      auto wide = widen<E>(at == first ? first_x : load_pack(residual + at, bytes - at));
      const auto weights =
          widen<E>(at == first ? first_weights : load_pack(norm.weight + at, bytes - at));
#pragma unroll
      for (size_t i = 0; i < sizeof wide / sizeof(float); ++i)
        wide.items[i] = normalized(wide.items[i], factor, weights.items[i]);
      store_pack(norm.out + row * bytes + at, narrow<E, uint4>(wide), bytes - at);
    }
  }
}

// Not inlined, so that it takes no registers from the loops of the Simple protocol.
__device__ __noinline__ void normalize_stored_sum(const NormArgs& norm) {
  const size_t bytes = row_bytes_of(norm);
  with_model_float(norm.type, [&](auto element) {
    normalize_rows<decltype(element), size_t>(
        norm, rows_of_block(norm),
        [&](size_t row, size_t at) { return load_pack(norm.sum + row * bytes + at, bytes - at); });
  });
}

__device__ void poison_rows(const NormArgs& norm) {
  const Range rows = rows_of_block(norm);
  const size_t bytes = row_bytes_of(norm);
  fill_with_nan(norm.out + rows.begin * bytes, rows.size * bytes);
  fill_with_nan(norm.residual + rows.begin * bytes, rows.size * bytes);
}

// A block's rows in its Simple slots, for one step. Between GPUs a rank stores them at every other
// rank. Elsewhere it stores them once, and the others load them from there.
class RowSlots {
 public:
  // In shared memory, by rank.
  struct Addresses {
    std::byte* from[kMaxLocalRanks];
    std::byte* to[kMaxLocalRanks];
  };

  // For the next step. The block must synchronize before it uses the slots.
  __device__ RowSlots(const CollArgs& args, const Peers& peers, const NormArgs& norm,
                      const BlockSync& sync, Addresses& addresses)
      : args_(args), peers_(peers), addresses_(addresses), bytes_(row_bytes_of(norm)) {
    if (const int other = threadIdx.x; other < args.shape.ranks) {
      const size_t offset = sync.simple_offset(sync.step() + 1);
      addresses.from[other] = sync.simple_slot(pushes() ? peers.rank : other, other) + offset;
      addresses.to[other] = sync.simple_slot(pushes() ? other : peers.rank, peers.rank) + offset;
    }
  }

  __device__ void send(Range rows) const {
    const int ranks = args_.shape.ranks;
#pragma unroll 1
    for (uint32_t index = 0; index < rows.size; ++index) {
#pragma unroll 1
      for (uint32_t at = threadIdx.x * kPackBytes; at < bytes_; at += kNormStrideBytes) {
        const uint4 pack = input(rows.begin + index, at);
#pragma unroll 1
        for (int distance = 1; distance < (pushes() ? ranks : 2); ++distance) {
          jitter();
          __stcg(place(addresses_.to[(peers_.rank + distance) % ranks], index, at), pack);
        }
      }
    }
  }

  // In rank order, of the block's row number `index`. It loads several ranks' packs before it uses
  // any, so that their latencies overlap.
  template <class E>
  __device__ __forceinline__ uint4 sum(size_t row, uint32_t index, uint32_t at) const {
    constexpr int kWidth = 4;
    const uint4 own = input(row, at);
    Unpacked<E, uint4> total{};
#pragma unroll 1
    for (int first = 0; first < args_.shape.ranks; first += kWidth) {
      uint4 packs[kWidth];
      jitter();
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const bool is_other = first + i < args_.shape.ranks && first + i != peers_.rank;
        packs[i] = is_other ? __ldcg(place(addresses_.from[first + i], index, at)) : own;
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (first + i == 0)
          total = widen<E>(packs[i]);
        else if (first + i < args_.shape.ranks)
          accumulate<E, Op::sum>(total, widen<E>(packs[i]));
      }
    }
    return narrow<E, uint4>(total);
  }

 private:
  __device__ bool pushes() const { return peers_.medium == Medium::own_gpus; }
  __device__ uint4 input(size_t row, uint32_t at) const {
    return load_pack(args_.in + row * bytes_ + at, bytes_ - at);
  }
  __device__ uint4* place(std::byte* slot, uint32_t index, uint32_t at) const {
    const uint32_t packs = (bytes_ + kPackBytes - 1) / kPackBytes;
    return reinterpret_cast<uint4*>(slot + at) + index * packs;
  }

  const CollArgs& args_;
  const Peers& peers_;
  const Addresses& addresses_;
  uint32_t bytes_;  // Of a row.
};

TUTTI_KERNEL void tutti_local_norm(const __grid_constant__ NormArgs norm) {
  pdl_wait();
  pdl_trigger();
  normalize_stored_sum(norm);
}

// For a few rows, as in decoding. Each block:
//   1. stores its rows of the input in its slots, and runs the barrier;
//   2. adds up all ranks' rows and normalises them, so that the sum never leaves the registers.
TUTTI_KERNEL void tutti_norm_in_one_step(const __grid_constant__ CollArgs args,
                                         const __grid_constant__ Peers peers,
                                         const __grid_constant__ NormArgs norm) {
  __shared__ RowSlots::Addresses addresses;
  const Range rows = rows_of_block(norm);
  pdl_wait();
  BlockSync sync(args, peers);
  const RowSlots slots(args, peers, norm, sync, addresses);
  __syncthreads();  // Publishes the addresses.
  bool succeeded = !sync.has_given_up();
  if (succeeded) {
    sync.begin_step();
    slots.send(rows);
    succeeded = sync.barrier();
  }
  pdl_trigger();
  if (succeeded) {
    with_model_float(norm.type, [&](auto element) {
      using E = decltype(element);
      normalize_rows<E, uint32_t>(norm, rows, [&](size_t row, uint32_t at) {
        return slots.sum<E>(row, row - rows.begin, at);
      });
    });
  }
  sync.finish(succeeded, [&] { poison_rows(norm); });
}

// For more bytes. Each block allreduces its rows into the output with the Simple protocol, and
// normalises them there while they are in the cache.
TUTTI_KERNEL void tutti_simple_norm(const __grid_constant__ CollArgs args,
                                    const __grid_constant__ Peers peers,
                                    const __grid_constant__ NormArgs norm,
                                    const SimpleSteps steps) {
  const auto work = [&] {
    return SimpleWork{args.in, args.out, range_of_block(args, row_bytes_of(norm))};
  };
  prepare_simple(args, peers, steps, work);
  pdl_wait();
  BlockSync sync(args, peers);
  const bool succeeded = run_simple(args, peers, steps, sync);
  __syncthreads();  // Publishes the sum, which other warps have stored.
  if (succeeded) normalize_stored_sum(norm);
  sync.finish(succeeded, [&] { poison_rows(norm); });
}

}  // namespace

void load_local_norm_kernel() { load<tutti_local_norm>(); }

void launch_local_norm(const NormArgs& norm, cudaStream_t stream) {
  launch<tutti_local_norm>({local_norm_blocks(norm.rows)}, stream, norm);
}

void load_fused_norm_kernels() { load<tutti_norm_in_one_step, tutti_simple_norm>(); }

void launch_norm_in_one_step(const CollArgs& args, const Peers& peers, const NormArgs& norm,
                             unsigned blocks, cudaStream_t stream) {
  launch<tutti_norm_in_one_step>({blocks, true, !peers.on_one_gpu()}, stream, args, peers, norm);
}

void launch_simple_norm(const CollArgs& args, const Peers& peers, const NormArgs& norm,
                        SimpleSteps steps, unsigned blocks, cudaStream_t stream) {
  launch<tutti_simple_norm>({blocks, !args.is_long, !peers.on_one_gpu()}, stream, args, peers, norm,
                            steps);
}

}  // namespace tutti::cuda
