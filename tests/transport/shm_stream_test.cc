// Both ends of a ShmStream, in one thread.

#include "transport/shm/shm_stream.h"

#include <deque>
#include <random>

#include "core/thresholds.h"
#include "tests/support/ranks.h"
#include "transport/shm/segment.h"

namespace tutti::test {
namespace {

struct Ends {
  Mapping memory{create_segment(ShmStream::segment_bytes())};
  std::array<ShmStream, 2> sides{ShmStream(memory.data(), 0), ShmStream(memory.data(), 1)};
};

TEST(ShmStream, KeepsBothDirectionsWholeWhateverTheSizesAndTheBacklog) {
  in_child([] {
    Ends ends;
    std::mt19937 random(7);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    std::vector<std::byte> noise(100 * kKiB);
    for (std::byte& byte : noise) byte = static_cast<std::byte>(random() | 1);
    std::array<std::deque<std::byte>, 2> expected;
    int refusals = 0;
    for (int step = 0; step < 8000; ++step) {
      const int side = static_cast<int>(random() % 2);
      ShmStream& stream = ends.sides[side];
      const size_t size = random() % (size_t{1} << random() % 17);
      // Long phases of mostly writing fill the rings, and those of mostly reading empty them.
      if (random() % 10 < (step / 2000 % 2 == 0 ? 9 : 1)) {
        const std::byte* data = &noise[random() % 1000];
        const size_t head = std::min<size_t>(size, random() % 100);
        const bool has_room = stream.has_room(size);
        const size_t taken = stream.write({data, head}, {data + head, size - head});
        ASSERT_EQ(taken == size, has_room);
        refusals += taken == 0 && size > 0 ? 1 : 0;
        expected[1 - side].insert(expected[1 - side].end(), data, data + taken);
        continue;
      }
      const std::span<const std::byte> unread = stream.peek();
      ASSERT_EQ(unread.empty(), expected[side].empty());
      ASSERT_LE(unread.size(), expected[side].size());
      const auto read =
          unread.first(random() % 4 == 0 ? std::min(size, unread.size()) : unread.size());
      if (read.empty()) continue;
      ASSERT_TRUE(std::equal(read.begin(), read.end(), expected[side].begin()));
      expected[side].erase(expected[side].begin(), expected[side].begin() + std::ssize(read));
      stream.consume(read.size());
    }
    EXPECT_GT(refusals, 0);
  });
}

TEST(ShmStream, AnAnswerTakesTheMemoryOfWhatWasJustRead) {
  in_child([] {
    Ends ends;
    const std::vector<std::byte> data(5001);
    std::set<const std::byte*> places;
    for (int turn = 0; turn < 20; ++turn) {
      ASSERT_EQ(ends.sides[turn % 2].write({}, {data.data(), data.size()}), data.size());
      places.insert(ends.sides[1 - turn % 2].peek().data());
      ends.sides[1 - turn % 2].consume(data.size());
    }
    EXPECT_EQ(places.size(), 1);
  });
}

// Programs count on short sends that return before their receives are posted.
TEST(ShmStream, HoldsAllThatASenderHasCreditFor) {
  in_child([] {
    const std::vector<std::byte> data(thresholds.eager_bytes);
    for (const size_t size : {size_t{24}, size_t{57}, size_t{121}, data.size()}) {
      Ends ends;
      for (size_t sent = 0; sent < thresholds.eager_credit_bytes; sent += size)
        ASSERT_EQ(ends.sides[0].write({}, {data.data(), size}), size);
    }
  });
}

}  // namespace
}  // namespace tutti::test
