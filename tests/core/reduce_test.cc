#include "core/reduce.h"

#include <cmath>
#include <cstring>

#include <gtest/gtest.h>

#include "core/types.h"
#include "tests/support/reference.h"

namespace tutti::test {
namespace {

using Column = std::vector<uint64_t>;

// Reduces the columns with every build that this processor runs, from misaligned buffers.
void check_reduce(DataType type, Op op, const std::vector<Column>& columns) {
  const size_t unit = size_of(type);
  const size_t count = columns[0].size();
  std::vector<std::vector<std::byte>> buffers(columns.size(),
                                              std::vector<std::byte>((count + 1) * unit));
  std::vector<const std::byte*> sources;
  for (size_t s = 0; s < columns.size(); ++s) {
    sources.push_back(buffers[s].data() + s % 2 * unit);
    for (size_t i = 0; i < count; ++i)
      std::memcpy(&buffers[s][(i + s % 2) * unit], &columns[s][i], unit);
  }
  Column expected(count);
  Column terms(columns.size());
  for (size_t i = 0; i < count; ++i) {
    for (size_t s = 0; s < columns.size(); ++s) terms[s] = columns[s][i];
    expected[i] = reference_reduce(type, op, terms, terms.size());
  }

  for (const Reducer& reducer : available_reducers()) {
    std::vector first((count + 1) * unit, std::byte{0x5a});
    std::vector second = first;
    const std::array sinks{first.data(), second.data()};
    reducer.run({make_reduction(type, op, static_cast<uint32_t>(columns.size())), sources.data(),
                 sources.size(), sinks.data(), 2, count});
    ASSERT_EQ(first, second);
    ASSERT_EQ(first[count * unit], std::byte{0x5a});
    for (size_t i = 0; i < count; ++i) {
      uint64_t got = 0;
      std::memcpy(&got, &first[i * unit], unit);
      if (got == expected[i] ||
          (std::isnan(decode(type, got)) && std::isnan(decode(type, expected[i]))))
        continue;
      FAIL() << reducer.name << ' ' << name(type) << ' ' << name(op) << " of " << columns[0][i]
             << " and " << columns[1][i] << ": " << got << ", not " << expected[i];
    }
  }
}

TEST(Reduce, EveryTypeAndOperationAtEveryTail) {
  for (const DataType type : all_types()) {
    for (const Op op : ops_for(type)) {
      for (const size_t count : {0, 1, 3, 15, 16, 17, 63, 64, 65, 255, 256, 257, 1031}) {
        const int sources = 2 + static_cast<int>(count % 5);
        std::vector columns(sources, Column(count));
        for (int s = 0; s < sources; ++s) {
          for (size_t i = 0; i < count; ++i) columns[s][i] = sample(type, op, false, i, s, sources);
        }
        check_reduce(type, op, columns);
      }
    }
  }
}

// All pairs of 8-bit floats, and every 16-bit float with partners that make ties and overflows.
TEST(Reduce, NarrowFloatsRoundToNearestEven) {
  for (const DataType type : {DataType::f8e4m3, DataType::f8e5m2, DataType::f16, DataType::bf16}) {
    for (const uint64_t step : {0, 1, 0x8001, 0x0403, 0x2d57}) {
      std::vector columns(2, Column(65536));
      for (uint64_t i = 0; i < 65536; ++i) {
        columns[0][i] = size_of(type) == 1 ? i % 256 : i;
        columns[1][i] = size_of(type) == 1 ? i / 256 : (i + step) % 65536;
      }
      for (const Op op : ops_for(type)) check_reduce(type, op, columns);
      if (size_of(type) == 1) break;
    }
  }
}

TEST(Reduce, MinAndMaxPropagateNan) {
  for (const DataType type : {DataType::f32, DataType::f64}) {
    const uint64_t nan = test::encode(type, NAN);
    const uint64_t one = test::encode(type, 1);
    for (const Op op : {Op::min, Op::max}) {
      ASSERT_TRUE(std::isnan(decode(type, reference_reduce(type, op, Column{one, nan, one}, 3))));
      check_reduce(type, op, {{nan, one, one}, {one, nan, one}, {one, one, nan}});
    }
  }
}

TEST(Reduce, TheReferenceKnowsThePublishedLimits) {
  EXPECT_EQ(decode(DataType::f16, 0x7bff), 65504);
  EXPECT_EQ(decode(DataType::f16, 1), 0x1p-24);
  EXPECT_EQ(decode(DataType::bf16, 0x3f80), 1);
  EXPECT_EQ(decode(DataType::f8e4m3, 0x7e), 448);
  EXPECT_EQ(decode(DataType::f8e5m2, 0x7b), 57344);
  EXPECT_EQ(test::encode(DataType::f8e4m3, 1e9), 0x7e);
  EXPECT_EQ(test::encode(DataType::f8e5m2, 61440), 0x7c);
  EXPECT_EQ(test::encode(DataType::f16, 2049), test::encode(DataType::f16, 2048));
  EXPECT_EQ(reference_reduce(DataType::i8, Op::avg, Column{100, 100, 0}, 3),
            static_cast<uint8_t>(-56 / 3));
}

}  // namespace
}  // namespace tutti::test
