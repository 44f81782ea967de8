#include "core/copy.h"

#include <vector>

#include <gtest/gtest.h>

namespace tutti::test {
namespace {

std::vector<std::byte> pattern(size_t bytes, size_t step) {
  std::vector<std::byte> data(bytes);
  for (size_t i = 0; i < bytes; ++i) data[i] = static_cast<std::byte>(i * step % 251);
  return data;
}

TEST(Copy, MovesExactlyItsBytesAtEveryDistance) {
  for (size_t ahead = 0; ahead < 40; ++ahead) {
    for (const size_t bytes : {0, 1, 2047, 2048, 2063, 4091}) {
      std::vector<std::byte> memory = pattern(3 * 4096UL, 7);
      std::vector<std::byte> expected = memory;
      for (size_t i = 0; i < bytes; ++i) expected[4099 + ahead + i] = memory[3 + i];
      copy_bytes(&memory[4099 + ahead], &memory[3], bytes);
      ASSERT_EQ(memory, expected) << bytes << " bytes, " << ahead << " ahead";
    }
  }
}

TEST(Copy, DrainsABufferBeforeItRefillsIt) {
  for (const size_t drained : {0, 63, 64, 1001}) {
    for (const size_t refilled : {0, 65, 1001}) {
      const std::vector<std::byte> in = pattern(refilled, 3);
      std::vector<std::byte> buffer = pattern(1100, 7);
      std::vector<std::byte> expected = buffer;
      std::copy(in.begin(), in.end(), expected.begin());
      std::vector<std::byte> out(drained);
      drain_and_refill(buffer.data(), out, in);
      EXPECT_EQ(out, pattern(drained, 7));
      EXPECT_EQ(buffer, expected);
    }
  }
}

}  // namespace
}  // namespace tutti::test
