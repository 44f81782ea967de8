#include "cuda/kernels/compressed.h"
#include "cuda/kernels/primitives/block_sync.cuh"
#include "cuda/kernels/primitives/packs.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/primitives/tiles.cuh"

namespace tutti::cuda {
namespace {

// A thread works on a unit: the elements whose codes take 16 bytes.
struct EncodedUnit {
  uint4 codes;
  int32_t exponent;
};

// Two neighbouring lanes hold one block. A slot has all codes of a chunk, and then its exponents.
template <class E>
struct Int8Units {
  static constexpr int kElements = 16;
  static constexpr bool kHasExponents = true;
  using Values = Array<float, kElements>;

  // All lanes of a warp call it.
  __device__ __forceinline__ static EncodedUnit encode(const Values& values) {
    unsigned top = 0;
#pragma unroll
    for (const float value : values.items)
      top = max(top, static_cast<unsigned>(int8::finite_magnitude<int32_t>(value)));
    top = max(top, __shfl_sync(kWholeWarp, top, threadIdx.x % kWarpSize ^ 1));
    const int32_t exponent = int8::exponent_for(top);
    Array<uint32_t, 4> words{};
#pragma unroll
    for (int i = 0; i < kElements; ++i)
      words.items[i / 4] |= (int8::encode<int32_t>(values.items[i], exponent) & 0xffU) << i % 4 * 8;
    return {bits_as<uint4>(words), exponent};
  }

  __device__ __forceinline__ static Values decode(const EncodedUnit& unit) {
    const auto words = bits_as<Array<uint32_t, 4>>(unit.codes);
    Values values;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      const int32_t code = static_cast<int8_t>(words.items[i / 4] >> i % 4 * 8);
      values.items[i] = int8::decode<E, float>(code, unit.exponent);
    }
    return values;
  }
};

struct Bf16Units {
  using Bf16 = Element<DataType::bf16, uint16_t, float>;
  static constexpr int kElements = 8;
  static constexpr bool kHasExponents = false;
  using Values = Array<float, kElements>;

  __device__ __forceinline__ static EncodedUnit encode(Values values) {
#pragma unroll
    for (float& value : values.items) value = within_bf16(value);
    return {narrow<Bf16, uint4>(values), 0};
  }
  __device__ __forceinline__ static Values decode(const EncodedUnit& unit) {
    return widen<Bf16>(unit.codes);
  }
};

// One block's share of a call. All its threads make the same calls.
//
// The data has a part for each owner, and the block has a range of each part, which it takes in
// chunks. A reduction's chunk has one step in which each rank encodes it into its slots at the
// owners. If all ranks need the result, it has one in which each owner encodes that into its own
// slot. The others decode it from there during their next step, so they load while they store.
template <class E, class Units>
class CompressedBlock {
 public:
  __device__ CompressedBlock(const CollArgs& args, const Peers& peers, uint32_t chunk,
                             BlockSync& sync)
      : args_(args), sync_(sync), chunk_(chunk), rank_(peers.rank), ranks_(args.shape.ranks) {}

  // Returns false if the call is given up.
  __device__ __forceinline__ bool run() {
    const bool reduces = args_.shape.reduces();
    const size_t longest = args_.shape.is_allreduce() ? part(0).size : args_.shape.bytes;
    const size_t most = Range{0, longest}.shard(0, gridDim.x, kCutBytes).size;
    const size_t chunks = (most + chunk_ * kUnit - 1) / (chunk_ * kUnit);
    for (size_t index = 0;; ++index) {
      const bool has_next = index < chunks;
      const uint32_t last_step = sync_.step();
      if (has_next) sync_.begin_step();
      for (int distance = 0; distance < ranks_ && has_next; ++distance) {
        if (reduces == (distance > 0)) send((rank_ + distance) % ranks_, index);
      }
      for (int distance = 1; distance < ranks_ && index > 0 && gathers(); ++distance)
        receive((rank_ + distance) % ranks_, index - 1, last_step);
      if (!has_next) return true;
      if (!sync_.barrier()) return false;
      if (!reduces) continue;
      const uint32_t scatter_step = sync_.step();
      if (gathers()) sync_.begin_step();
      reduce(index, scatter_step);
      if (gathers() && !sync_.barrier()) return false;
    }
  }

 private:
  using Values = typename Units::Values;
  static constexpr size_t kUnit = sizeof(typename E::Stored);
  static constexpr size_t kUnitBytes = Units::kElements * kUnit;
  static constexpr int kPacks = kUnitBytes / kPackBytes;
  static constexpr size_t kCutBytes = kBlockElements * sizeof(float);  // Whole blocks of any E.
  using Packs = Array<Unpacked<E, uint4>, kPacks>;

  __device__ bool gathers() const { return args_.shape.to == Role::all; }

  // In the buffer that holds all parts. The root of a broadcast owns it all.
  __device__ Range part(int owner) const {
    const CollShape& shape = args_.shape;
    if (shape.has_parts()) return shape_of(args_).part(owner);
    if (shape.reduces()) return Range{0, shape.bytes}.shard(owner, ranks_, kCutBytes);
    return {0, owner == shape.root ? shape.bytes : 0};
  }
  __device__ Range chunk(int owner, size_t index) const {
    const Range range = part(owner).shard(blockIdx.x, gridDim.x, kCutBytes);
    const size_t at = index * chunk_ * kUnit;
    return {range.begin + at, Range::clip(range.size, at, chunk_ * kUnit)};
  }
  __device__ std::byte* slot(int owner, int source, uint32_t step) const {
    return sync_.simple_slot(owner, source) + sync_.simple_offset(step);
  }

  // Calls `visit(unit, its offset, the bytes left from there)` for this thread's units of `bytes`.
  // A warp's lanes all take part, and those past the end have no bytes left.
  template <class Visit>
  __device__ __forceinline__ static void for_each_unit(size_t bytes, Visit visit) {
#pragma unroll 1
    for (uint32_t unit = threadIdx.x; (unit - unit % kWarpSize) * kUnitBytes < bytes;
         unit += kThreads)
      visit(unit, unit * kUnitBytes, Range::clip(bytes, unit * kUnitBytes, kUnitBytes));
  }

  __device__ __forceinline__ Values load_input(const std::byte* from, size_t left) const {
    Packs packs;
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const uint4 pack = load_pack(from + i * kPackBytes, Range::clip(left, i * kPackBytes, left));
      packs.items[i] = widen<E>(args_.factor == 1 ? pack : rescale<E>(pack, args_.factor));
    }
    return bits_as<Values>(packs);
  }
  __device__ __forceinline__ static void store_output(std::byte* to, const Values& values,
                                                      size_t left) {
    const auto packs = bits_as<Packs>(values);
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      store_pack(to + i * kPackBytes, narrow<E, uint4>(packs.items[i]),
                 Range::clip(left, i * kPackBytes, left));
    }
  }

  __device__ __forceinline__ EncodedUnit load_unit(const std::byte* slot, uint32_t unit) const {
    jitter();
    const auto* exponents = reinterpret_cast<const uint8_t*>(slot) + chunk_;
    return {__ldcg(reinterpret_cast<const uint4*>(slot) + unit),
            Units::kHasExponents ? __ldcg(exponents + unit / 2) : 0};
  }
  __device__ __forceinline__ void store_unit(std::byte* slot, uint32_t unit,
                                             const EncodedUnit& encoded) const {
    jitter();
    __stcg(reinterpret_cast<uint4*>(slot) + unit, encoded.codes);
    if (Units::kHasExponents && unit % 2 == 0)
      __stcg(reinterpret_cast<uint8_t*>(slot) + chunk_ + unit / 2,
             static_cast<uint8_t>(encoded.exponent));
  }

  // Encodes this rank's input for `owner`. If that is this rank, it keeps what the others decode.
  __device__ __forceinline__ void send(int owner, size_t index) const {
    const Range range = chunk(owner, index);
    const size_t skipped = args_.shape.from == Role::owner ? part(owner).begin : 0;
    std::byte* to = slot(owner, rank_, sync_.step());
    for_each_unit(range.size, [&](uint32_t unit, size_t at, size_t left) {
      const EncodedUnit encoded =
          Units::encode(load_input(args_.in + (range.begin - skipped) + at, left));
      if (left == 0) return;
      store_unit(to, unit, encoded);
      if (owner == rank_) store_output(args_.out + range.begin + at, Units::decode(encoded), left);
    });
  }

  // Each load crosses PCIe, so the next is under way while one is decoded.
  __device__ __forceinline__ void receive(int owner, size_t index, uint32_t step) const {
    const Range range = chunk(owner, index);
    const std::byte* from = slot(owner, owner, step);
    const auto fetch = [&](uint32_t unit) {
      return unit * kUnitBytes < range.size ? load_unit(from, unit) : EncodedUnit{};
    };
    EncodedUnit next = fetch(threadIdx.x);
    for_each_unit(range.size, [&](uint32_t unit, size_t at, size_t left) {
      const EncodedUnit encoded = next;
      next = fetch(unit + kThreads);
      if (left > 0) store_output(args_.out + range.begin + at, Units::decode(encoded), left);
    });
  }

  // Of all ranks' units in rank order, each multiplied by `factor`.
  __device__ __forceinline__ Values sum(const EncodedUnit& own, uint32_t unit, uint32_t step,
                                        float factor) const {
    constexpr int kWidth = 2;
    Values total;
#pragma unroll
    for (float& value : total.items) value = -0.F;  // Adding to it changes no bit.
#pragma unroll 1
    for (int first = 0; first < ranks_; first += kWidth) {
      EncodedUnit units[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        const bool is_other = first + i < ranks_ && first + i != rank_;
        units[i] = is_other ? load_unit(slot(rank_, first + i, step), unit) : own;
      }
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        if (first + i >= ranks_) break;
        const Values next = Units::decode(units[i]);
#pragma unroll
        for (int j = 0; j < Units::kElements; ++j) total.items[j] += next.items[j] * factor;
      }
    }
    return total;
  }

  // As without compression, a sum that E cannot hold becomes infinite, and an average does not.
  __device__ __noinline__ Values settle_overflows(Values total, EncodedUnit own, uint32_t unit,
                                                  uint32_t step) const {
    const Values reduced = sum(own, unit, step, kHeadroom);
    for (int i = 0; i < Units::kElements; ++i) {
      float& value = total.items[i];
      if (args_.reduction.divisor != 1)
        value = finite_average<E>(value, reduced.items[i] / args_.reduction.float_divisor<float>());
      else if (fabsf(value) > largest<E>())
        value = widen<E>(narrow<E, typename E::Stored>({{value}})).items[0];
    }
    return total;
  }

  __device__ __forceinline__ void reduce(size_t index, uint32_t scatter_step) const {
    const Range range = chunk(rank_, index);
    std::byte* out = args_.out + (gathers() ? range.begin : range.begin - part(rank_).begin);
    for_each_unit(range.size, [&](uint32_t unit, size_t at, size_t left) {
      const EncodedUnit own = Units::encode(load_input(args_.in + range.begin + at, left));
      Values total = left > 0 ? sum(own, unit, scatter_step, 1) : Values{};
      bool overflows = false;
#pragma unroll
      for (float& value : total.items) {
        if (args_.reduction.divisor != 1) value /= args_.reduction.float_divisor<float>();
        overflows |= fabsf(value) > largest<E>();
      }
      if (overflows) total = settle_overflows(total, own, unit, scatter_step);
      if (gathers()) {
        const EncodedUnit result = Units::encode(total);
        if (left > 0) store_unit(slot(rank_, rank_, sync_.step()), unit, result);
        total = Units::decode(result);
      }
      if (left > 0) store_output(out + at, total, left);
    });
  }

  const CollArgs& args_;
  BlockSync& sync_;
  uint32_t chunk_;  // In elements.
  int rank_;
  int ranks_;
};

__device__ __forceinline__ bool run_compressed(const CollArgs& args, const Peers& peers,
                                               Compression format, uint32_t chunk,
                                               BlockSync& sync) {
  if (sync.has_given_up()) return false;
  if (format == Compression::bf16)
    return CompressedBlock<Element<DataType::f32, float>, Bf16Units>(args, peers, chunk, sync)
        .run();
  return with_model_float(args.reduction.type, [&](auto element) {
    using E = decltype(element);
    return CompressedBlock<E, Int8Units<E>>(args, peers, chunk, sync).run();
  });
}

// A block that fails has a range in each shard of an allreduce, so it fills the whole output.
TUTTI_KERNEL void tutti_compressed(const __grid_constant__ CollArgs args,
                                   const __grid_constant__ Peers peers, const Compression format,
                                   const uint32_t chunk) {
  pdl_wait();
  BlockSync sync(args, peers);
  sync.finish(run_compressed(args, peers, format, chunk, sync), [&] {
    poison_output(args, peers.rank, {0, args.shape.bytes});
  });
}

}  // namespace

void load_compressed_kernel() { load<tutti_compressed>(); }

void launch_compressed(const CollArgs& args, const Peers& peers, Compression format, uint32_t chunk,
                       unsigned blocks, cudaStream_t stream) {
  launch<tutti_compressed>({blocks, !args.is_long, true}, stream, args, peers, format, chunk);
}

}  // namespace tutti::cuda
