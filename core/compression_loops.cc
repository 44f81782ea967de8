// The host loops of compression. The build compiles this file once per instruction set, and names
// the entry point in TUTTI_COMPRESS.

#include <cstring>

#include "core/compression.h"
#include "core/vectors.h"

namespace tutti {
namespace {

using Ints = Vector<int32_t>;
using Bf16 = Element<DataType::bf16, uint16_t, float>;

constexpr size_t kFloatLanes = kVectorBytes / sizeof(float);
constexpr size_t kBlockVectors = kBlockElements / kFloatLanes;
using Block = Floats[kBlockVectors];

template <size_t Lanes>
TUTTI_INLINE int32_t largest_lane(Vector<int32_t, Lanes> vector) {
  if constexpr (Lanes == 2) {
    return vector[0] > vector[1] ? vector[0] : vector[1];
  } else {
    Vector<int32_t, Lanes / 2> halves[2];
    std::memcpy(halves, &vector, sizeof vector);
    return largest_lane<Lanes / 2>(halves[0] > halves[1] ? halves[0] : halves[1]);
  }
}

template <class E>
struct Int8Codec {
  static constexpr size_t kBytes = encoded_block_bytes(Compression::int8);

  static TUTTI_INLINE void encode(const Block& block, std::byte* to) {
    Ints top{};
    for (const Floats& values : block) {
      const Ints next = int8::finite_magnitude<Ints>(values);
      top = next > top ? next : top;
    }
    const int32_t exponent = int8::exponent_for(largest_lane<kFloatLanes>(top));
    to[0] = static_cast<std::byte>(exponent);
    for (size_t i = 0; i < kBlockVectors; ++i) {
      store_vector(to + 1 + i * kFloatLanes,
                   low_bytes(bits_as<Words>(int8::encode<Ints>(block[i], exponent))));
    }
  }

  static TUTTI_INLINE Floats decode(const std::byte* from, size_t i) {
    const Words bytes = extend(load_vector<Quarters>(from + 1 + i * kFloatLanes));
    return int8::decode<E, Floats>(bits_as<Ints>(bytes << 24) >> 24, static_cast<int32_t>(from[0]));
  }
};

struct Bf16Codec {
  static constexpr size_t kBytes = encoded_block_bytes(Compression::bf16);

  static TUTTI_INLINE void encode(const Block& block, std::byte* to) {
    for (size_t i = 0; i < kBlockVectors; ++i)
      store_vector(to + i * sizeof(Halves), narrow<Bf16>(within_bf16(block[i])));
  }

  static TUTTI_INLINE Floats decode(const std::byte* from, size_t i) {
    return widen<Bf16>(load_vector<Halves>(from + i * sizeof(Halves)));
  }
};

template <class E, class Codec>
struct BlockLoops {
  using Stored = StoredVector<E>;
  static constexpr size_t kPlainBytes = kBlockVectors * sizeof(Stored);

  // Of the encoded blocks at offset `at`, with each term multiplied by `factor`.
  static TUTTI_INLINE void sum(const CompressArgs& args, size_t at, float factor, Block& total) {
    for (size_t i = 0; i < kBlockVectors; ++i)
      total[i] = Codec::decode(args.encoded_sources[0] + at, i) * factor;
    for (size_t source = 1; source < args.source_count; ++source) {
      for (size_t i = 0; i < kBlockVectors; ++i)
        total[i] += Codec::decode(args.encoded_sources[source] + at, i) * factor;
    }
  }

  // As without compression, a sum that E cannot hold becomes infinite, and an average does not.
  static TUTTI_INLINE void reduce(const CompressArgs& args, size_t at, Block& total) {
    sum(args, at, 1, total);
    const bool averages = args.reduction.divisor != 1;
    if (!averages && args.source_count == 1) return;
    const auto divisor = args.reduction.float_divisor<float>();
    const auto overflows = [](Floats values) __attribute__((always_inline)) {
      return (values > largest<E>()) | (values < -largest<E>());
    };
    Ints any{};
    for (Floats& values : total) {
      if (averages) values /= divisor;
      any |= overflows(values);
    }
    if (__builtin_expect(!any_bit(bits_as<Words>(any)), true)) return;
    Block reduced;
    sum(args, at, kHeadroom, reduced);
    for (size_t i = 0; i < kBlockVectors; ++i) {
      if (averages)
        total[i] = finite_average<E>(total[i], reduced[i] / divisor);
      else
        total[i] = overflows(total[i]) ? widen<E>(narrow<E>(total[i])) : total[i];
    }
  }

  // `from` and `to` are the block's plain elements, or null.
  static TUTTI_INLINE void run(const CompressArgs& args, size_t index, const std::byte* from,
                               std::byte* to) {
    const size_t at = index * Codec::kBytes;
    Block block;
    if (from == nullptr) reduce(args, at, block);
    for (size_t i = 0; i < kBlockVectors && from != nullptr; ++i)
      block[i] = widen<E>(load_vector<Stored>(from + i * sizeof(Stored)));
    if (args.encoded_sink != nullptr) Codec::encode(block, args.encoded_sink + at);
    for (size_t i = 0; i < kBlockVectors && to != nullptr; ++i) {
      if (args.encoded_sink != nullptr) block[i] = Codec::decode(args.encoded_sink + at, i);
      store_vector(to + i * sizeof(Stored), narrow<E>(block[i]));
    }
  }

  // Takes `args` by value, so that no store can alias it.
  static __attribute__((noinline)) void run_all(const CompressArgs args) {
    const size_t bytes = args.count * sizeof(typename E::Stored);
    for (size_t index = 0, at = 0; at < bytes; ++index, at += kPlainBytes) {
      const std::byte* from = args.plain_source != nullptr ? args.plain_source + at : nullptr;
      std::byte* to = args.plain_sink != nullptr ? args.plain_sink + at : nullptr;
      const bool is_partial = bytes - at < kPlainBytes;
      std::byte padded[kPlainBytes];
      if (is_partial && from != nullptr) {
        std::memset(padded, 0, sizeof padded);
        from = static_cast<std::byte*>(std::memcpy(padded, from, bytes - at));
      }
      run(args, index, from, is_partial ? padded : to);
      if (is_partial && to != nullptr) std::memcpy(to, padded, bytes - at);
    }
  }
};

}  // namespace

void TUTTI_COMPRESS(const CompressArgs& args) {
  if (args.format == Compression::bf16)
    return BlockLoops<Element<DataType::f32, float>, Bf16Codec>::run_all(args);
  with_model_float(args.reduction.type,
                   [&]<class E>(E) { BlockLoops<E, Int8Codec<E>>::run_all(args); });
}

}  // namespace tutti
