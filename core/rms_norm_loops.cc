// The host loops of the RMS norm. The build compiles this file once per instruction set, and names
// the entry point in TUTTI_NORMALIZE.

#include "core/rms_norm.h"
#include "core/vectors.h"

namespace tutti {
namespace {

template <class E>
struct NormLoops {
  using Stored = StoredVector<E>;
  static constexpr size_t kUnit = sizeof(typename E::Stored);
  static constexpr size_t kPositions = kNormStrideBytes / kUnit;

  // `left` is the number of bytes from there to the row's end.
  static TUTTI_INLINE Floats load(const std::byte* from, size_t left) {
    return widen<E>(left >= sizeof(Stored) ? load_vector<Stored>(from)
                                           : load_partial<Stored>(from, left));
  }
  static TUTTI_INLINE void store(std::byte* to, Stored vector, size_t left) {
    left >= sizeof(Stored) ? store_vector(to, vector) : store_partial(to, vector, left);
  }

  // Writes each level of the tree behind the one before, and pads the odd ones.
  static TUTTI_INLINE float add_as_tree(float* level, size_t count) {
    for (; count > 1; count /= 2) {
      if (count % 2 != 0) level[count++] = 0;
      float* next = level + count;
      for (size_t i = 0; i < count / 2; ++i) next[i] = level[2 * i] + level[2 * i + 1];
      level = next;
    }
    return level[0];
  }

  // Takes `args` by value, so that no store can alias it.
  static __attribute__((noinline)) void run_all(const NormArgs args) {
    const size_t bytes = args.row_length * kUnit;
    alignas(kVectorBytes) float tree[2 * kPositions];
    for (size_t row = 0; row < args.rows; ++row) {
      const std::byte* sum = args.sum + row * bytes;
      std::byte* out = args.out + row * bytes;
      std::byte* residual = args.residual + row * bytes;
      for (size_t at = 0; at < bytes; at += sizeof(Stored)) {
        const Stored rounded =
            narrow<E>(load(residual + at, bytes - at) + load(sum + at, bytes - at));
        store(residual + at, rounded, bytes - at);
        const Floats x = widen<E>(rounded);
        auto* sums = reinterpret_cast<std::byte*>(tree + at / kUnit % kPositions);
        store_vector(sums, at < kNormStrideBytes ? x * x : load_vector<Floats>(sums) + x * x);
      }
      const size_t positions = args.row_length < kPositions ? args.row_length : kPositions;
      const float factor = inverse_rms(add_as_tree(tree, positions), args.row_length, args.epsilon);
      for (size_t at = 0; at < bytes; at += sizeof(Stored)) {
        const Floats result =
            normalized(load(residual + at, bytes - at), factor, load(args.weight + at, bytes - at));
        store(out + at, narrow<E>(result), bytes - at);
      }
    }
  }
};

}  // namespace

void TUTTI_NORMALIZE(const NormArgs& args) {
  with_model_float(args.type, [&]<class E>(E) { NormLoops<E>::run_all(args); });
}

}  // namespace tutti
