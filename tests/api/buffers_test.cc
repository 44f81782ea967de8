// What everyday C++ passes as a buffer.

#include <numeric>
#include <span>

#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

struct Particle {
  float position;
  int id;
  char kind;
};

static_assert(std::is_convertible_v<std::span<float>, Buffer>);
static_assert(!std::is_convertible_v<std::span<const float>, Buffer>);
static_assert(!std::is_convertible_v<std::vector<float>, ConstBuffer>);
static_assert(!std::is_convertible_v<float, ConstBuffer>);
static_assert(!std::is_convertible_v<const float&, Buffer>);
static_assert(!std::is_convertible_v<std::vector<std::string>&, Buffer>);
static_assert(!std::is_convertible_v<std::vector<Buffer>&, Buffer>);

TEST(Buffers, ATemporarySpanOrOneVariable) {
  run_ranks(layout("memory"), 3, [](Communicator& comm) {
    std::vector<int> flat(7);
    std::iota(flat.begin(), flat.end(), comm.rank());
    comm.allreduce(std::span(flat).subspan(2, 2));
    EXPECT_EQ(std::vector(flat.begin() + 1, flat.begin() + 5),
              (std::vector{1 + comm.rank(), 9, 12, 4 + comm.rank()}));

    double loss = comm.rank() + 0.5;
    comm.allreduce(loss, {.op = Op::max});
    EXPECT_EQ(loss, 2.5);
    const int rank = comm.rank();
    std::array<int, 3> all{};
    comm.allgather(rank, all);
    EXPECT_EQ(all, (std::array{0, 1, 2}));
  });
}

// Buffer i has i bytes, and a gap behind it that must stay as it is.
TEST(Buffers, OfABatchMayHaveAnySmallSizeAndOrder) {
  run_ranks(layout("memory"), 3, [](Communicator& comm) {
    constexpr size_t kBuffers = 41;
    for (const size_t stride : {1, 7, 40}) {
      const auto value = [&](size_t at, int rank) { return (at * 3 + stride) * (rank + 1) % 80; };
      std::vector<uint8_t> data(kBuffers * kBuffers);
      std::vector<uint8_t> expected(data.size());
      for (size_t at = 0; at < data.size(); ++at) {
        data[at] = value(at, comm.rank());
        const bool is_gap = at % kBuffers >= at / kBuffers;
        expected[at] = is_gap ? data[at] : value(at, 0) + value(at, 1) + value(at, 2);
      }
      std::vector<Buffer> batch;
      for (size_t i = 0; i < kBuffers; ++i) {
        const size_t index = i * stride % kBuffers;
        batch.emplace_back(&data[index * kBuffers], index);
      }
      comm.allreduce_batch(batch);
      EXPECT_EQ(data, expected) << stride;
    }
  });
}

// On one host these are not packed, so shards and chunks end in the middle of buffers.
TEST(Buffers, OfABatchAreScaledAndReducedWhereTheyLie) {
  run_ranks(layout("memory"), 3, [](Communicator& comm) {
    for (const double scale : {1.0, 1.0 + comm.rank()}) {
      std::vector<std::vector<float>> tensors;
      std::vector<Buffer> batch;
      const auto value = [](size_t tensor, size_t i) {
        return static_cast<float>(i % 1009 + 7 * tensor);
      };
      for (size_t t = 0; t < 90; ++t) {
        std::vector<float>& tensor = tensors.emplace_back(t % 9 == 4 ? 0 : t * 2713 % 15'013);
        for (size_t i = 0; i < tensor.size(); ++i)
          tensor[i] = value(t, i) + static_cast<float>(comm.rank());
        batch.emplace_back(tensor);
      }
      std::array<float, 2> weights{static_cast<float>(scale),
                                   static_cast<float>(scale * comm.rank())};
      comm.allreduce(weights);
      comm.allreduce_batch(batch, {.scale = scale});
      for (size_t t = 0; t < tensors.size(); ++t) {
        for (size_t i = 0; i < tensors[t].size(); ++i)
          ASSERT_EQ(tensors[t][i], weights[0] * value(t, i) + weights[1]) << t << " at " << i;
      }
    }
  });
}

TEST(Buffers, PlainStructsAreMovedButNotReduced) {
  run_ranks(layout("memory"), 3, [](Communicator& comm) {
    const std::vector<size_t> counts{1, 0, 3};
    const std::vector<Particle> own(counts[comm.rank()], {1.5F, comm.rank() + 7, 'p'});
    std::vector<Particle> all(4);
    comm.allgatherv(own, all, counts);
    EXPECT_EQ(std::tuple(all[0].id, all[1].id, all[3].id, all[3].kind), std::tuple(7, 9, 9, 'p'));

    all[2].id = comm.rank();
    comm.broadcast(all, 1);
    EXPECT_EQ(all[2].id, 1);

    const std::vector<std::string> words{"12 bytes", "no DataType"};
    expect_error(ErrorCode::invalid_argument, words, [&] { comm.allreduce(all); });
    expect_error(ErrorCode::invalid_argument, words, [&] { comm.allreduce_batch({all}); });
    expect_error(ErrorCode::invalid_argument, words, [&] { comm.allreduce_multi({{all}}); });
    expect_error(ErrorCode::invalid_argument, {"out has 3 elements", "make it 4"},
                 [&] { comm.allgatherv(own, std::span(all).first(3), counts); });
  });
}

}  // namespace
}  // namespace tutti::test
