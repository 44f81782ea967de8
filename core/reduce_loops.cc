// The host reduction loops. The build compiles this file once per instruction set, and names the
// entry point in TUTTI_REDUCE.

#include "core/reduce.h"
#include "core/vectors.h"

namespace tutti {
namespace {

// `Width` vectors at byte offset `at`, in registers. With `Partial`, `bytes` of one vector.
template <class E, int Width, bool Partial>
struct Vectors {
  using Stored = StoredVector<E>;
  using Wide = Vector<typename E::Wide>;

  const ReduceArgs& args;
  size_t at;
  size_t bytes = 0;

  TUTTI_INLINE Wide load(size_t source, int i) const {
    const std::byte* from = args.sources[source] + at + i * sizeof(Stored);
    return widen<E>(Partial ? load_partial<Stored>(from, bytes) : load_vector<Stored>(from));
  }

  TUTTI_INLINE void store(const Wide (&total)[Width]) const {
    Stored result[Width];
    for (int i = 0; i < Width; ++i) result[i] = narrow<E>(total[i]);
    for (size_t sink = 0; sink < args.sink_count; ++sink) {
      std::byte* to = args.sinks[sink] + at;
#pragma GCC unroll 4
      for (int i = 0; i < Width; ++i) {
        if constexpr (Partial)
          store_partial(to, result[i], bytes);
        else
          store_vector(to + i * sizeof(Stored), result[i]);
      }
    }
  }

  template <Op O>
  TUTTI_INLINE void reduce() const {
    using Operands = Vector<Operand<typename E::Wide, O>>;
    Operands total[Width];
    for (int i = 0; i < Width; ++i) total[i] = bits_as<Operands>(load(0, i));
    for (size_t source = 1; source < args.source_count; ++source) {
      for (int i = 0; i < Width; ++i)
        total[i] = combine<O>(total[i], bits_as<Operands>(load(source, i)));
    }

    Wide wide[Width];
    for (int i = 0; i < Width; ++i) {
      auto result = bits_as<Wide>(total[i]);
      if constexpr (O == Op::sum && !E::kFloat) {
        if (args.reduction.divisor != 1) {
#pragma GCC unroll 1
          for (size_t lane = 0; lane < kLanes<E>; ++lane)
            result[lane] = divide<typename E::Wide>(result[lane], args.reduction.divisor);
        }
      }
      if constexpr (O == Op::product && E::kFloat)
        result *= static_cast<typename E::Wide>(args.factor);
      wide[i] = result;
    }
    store(wide);
  }

  // Of floats, with each term multiplied by `factor`.
  TUTTI_INLINE void weighted_average(typename E::Wide factor, Wide (&total)[Width]) const {
    const auto weight = [&](size_t source) __attribute__((always_inline)) {
      return args.weights != nullptr ? factor * args.weights[source] : factor;
    };
    for (int i = 0; i < Width; ++i) total[i] = load(0, i) * weight(0);
    for (size_t source = 1; source < args.source_count; ++source) {
      for (int i = 0; i < Width; ++i) total[i] += load(source, i) * weight(source);
    }
    for (int i = 0; i < Width; ++i) total[i] /= args.reduction.float_divisor<typename E::Wide>();
  }

  TUTTI_INLINE void average() const {
    Wide total[Width];
    weighted_average(1, total);
    decltype(Wide{} > 0) overflows{};
    for (int i = 0; i < Width; ++i)
      overflows |= (total[i] > largest<E>()) | (total[i] < -largest<E>());
    if (__builtin_expect(any_bit(bits_as<Words>(overflows)), false)) {
      Wide reduced[Width];
      weighted_average(kHeadroom, reduced);
      for (int i = 0; i < Width; ++i) total[i] = finite_average<E>(total[i], reduced[i]);
    }
    store(total);
  }

  template <Op O>
  TUTTI_INLINE void run() const {
    if constexpr (O == Op::avg)
      average();
    else
      reduce<O>();
  }
};

template <class E, Op O>
__attribute__((noinline)) void reduce_all(const ReduceArgs& given) {
  const ReduceArgs args = given;  // So that no store can alias it.
  constexpr size_t kStep = sizeof(StoredVector<E>);
  const size_t bytes = args.count * sizeof(typename E::Stored);
  size_t at = 0;
  for (; at + 4 * kStep <= bytes; at += 4 * kStep) Vectors<E, 4, false>{args, at}.template run<O>();
  for (; at + kStep <= bytes; at += kStep) Vectors<E, 1, false>{args, at}.template run<O>();
  if (at < bytes) Vectors<E, 1, true>{args, at, bytes - at}.template run<O>();
}

}  // namespace

void TUTTI_REDUCE(const ReduceArgs& args) {
  with_element(args.reduction.type, [&]<class E>(E) {
    if constexpr (E::kFloat) {
      if (args.reduction.divisor != 1) return reduce_all<E, Op::avg>(args);
    }
    with_op<E>(args.reduction.op, [&]<class O>(O) { reduce_all<E, O::kOp>(args); });
  });
}

}  // namespace tutti
