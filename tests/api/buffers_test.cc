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
