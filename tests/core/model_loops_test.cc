// Every build of the host's loops for the norm and for compression.

#include <cmath>

#include <gtest/gtest.h>

#include "core/compression.h"
#include "core/reduce.h"
#include "core/rms_norm.h"
#include "tests/support/model_reference.h"

namespace tutti::test {
namespace {

// Elements at an odd address, with a guard byte behind them.
class Stored {
 public:
  Stored(DataType type, const Values& values)
      : type_(type), count_(values.size()), bytes_((count_ + 1) * size_of(type) + 1, kGuard) {
    store_values(type, values, data());
  }
  std::byte* data() { return bytes_.data() + size_of(type_); }
  Values values() {
    EXPECT_EQ(bytes_.back(), kGuard);
    return load_values(type_, data(), count_);
  }

 private:
  static constexpr std::byte kGuard{0x5a};
  DataType type_;
  size_t count_;
  std::vector<std::byte> bytes_;
};

TEST(NormLoops, GiveTheDefinedBitsWhichAreCloseToTheFormula) {
  std::mt19937_64 random(1);
  for (const DataType type : kModelFloats) {
    for (const size_t length : {1, 2, 3, 15, 17, 33, 576, 2047, 2049, 4095, 4096, 4097, 9001}) {
      const Values sum = normal_values(type, 2 * length, random);
      const Values before = normal_values(type, 2 * length, random);
      const Values weight = normal_values(type, length, random);
      Values after = before;
      const Values expected = reference_norm(type, sum, after, weight, 1e-5F);
      for (const Reducer& build : available_reducers()) {
        SCOPED_TRACE(testing::Message() << build.name << ' ' << name(type) << ' ' << length);
        Stored data(type, sum);
        Stored residual(type, before);
        build.normalize({type, 2, length, 1e-5F, data.data(), residual.data(),
                         Stored(type, weight).data(), data.data()});
        ASSERT_EQ(compare_values(residual.values(), after), "");
        ASSERT_EQ(compare_values(data.values(), expected), "");
      }
      double squares = 0;
      for (size_t i = 0; i < length; ++i) squares += after[i] * after[i];
      for (size_t i = 0; i < length; ++i) {
        const double exact = after[i] / std::sqrt(squares / length + 1e-5) * weight[i];
        ASSERT_NEAR(expected[i], exact,
                    std::abs(exact) * (type == DataType::f32 ? 1e-6 : 4e-3) + 1e-7);
      }
    }
  }
}

void check_compression_loops(Compression format, DataType type, Op op, size_t count,
                             std::mt19937_64& random) {
  std::vector<Values> inputs(2 + random() % 4);
  for (Values& input : inputs) input = wild_values(type, count, random);
  const Reduction reduction = make_reduction(type, op, inputs.size());
  const Values once = reference_compressed_reduce(format, type, op, inputs, false);
  const Values twice = reference_compressed_reduce(format, type, op, inputs, true);
  for (const Reducer& build : available_reducers()) {
    SCOPED_TRACE(testing::Message() << build.name << ' ' << name(format) << ' ' << name(type) << ' '
                                    << name(op) << ' ' << count);
    std::vector encoded(inputs.size() + 1, std::vector<std::byte>(encoded_bytes(format, count)));
    std::vector<const std::byte*> sources;
    for (const Values& input : inputs) {
      Stored plain(type, input);
      std::byte* sink = encoded[sources.size()].data();
      build.compress({format, reduction, count, plain.data(), nullptr, 0, sink, plain.data()});
      ASSERT_EQ(compare_values(plain.values(), reference_compress(format, type, input)), "");
      sources.push_back(sink);
    }
    for (std::byte* sink : {static_cast<std::byte*>(nullptr), encoded.back().data()}) {
      Stored out(type, Values(count));
      build.compress(
          {format, reduction, count, nullptr, sources.data(), sources.size(), sink, out.data()});
      ASSERT_EQ(compare_values(out.values(), sink == nullptr ? once : twice), "");
    }
  }
}

TEST(CompressionLoops, GiveTheDefinedBits) {
  std::mt19937_64 random(2);
  for (const Op op : {Op::sum, Op::avg}) {
    for (const size_t count : {1, 31, 32, 33, 100, 8001}) {
      check_compression_loops(Compression::bf16, DataType::f32, op, count, random);
      for (const DataType type : kModelFloats)
        check_compression_loops(Compression::int8, type, op, count, random);
    }
  }
}

}  // namespace
}  // namespace tutti::test
