// alltoallv_dynamic.

#include "core/types.h"
#include "tests/support/model_checks.h"

namespace tutti::test {
namespace {

using DynamicCounts = LayoutTest;

TEST_P(DynamicCounts, MatchTheReference) {
  for (const int ranks : {1, 2, 5}) {
    run_ranks(
        GetParam(), ranks,
        [&](Communicator& comm) {
          const auto arena = Arena::make(GetParam(), comm, kMiB);
          std::mt19937_64 random(ranks);
          for (const size_t max_count : {0, 1, 3, 30, 30, 200, 200, 200, 2000, 2000, 9000}) {
            check_dynamic(
                comm, *arena,
                {.type = std::array{DataType::u8, DataType::bf16, DataType::f64}[random() % 3],
                 .max_count = max_count,
                 .multiple = random() % 2 == 0 && max_count > 30 ? 16U : 1U,
                 .misaligned = random() % 3 == 0,
                 .async = random() % 3 == 0,
                 .seed = random()});
          }
        },
        shrink_chunks);
  }
}

// Every rank sends 4 elements to each, but for one count of rank 1.
TEST_P(DynamicCounts, ThatDoNotFitNameTheRankAndWriteNothingElse) {
  struct Fault {
    int64_t count;  // To rank 2.
    int rank;
    const char* words;
  };
  const std::vector<Fault> faults{
      {-3, 1, "rank 1 has a count of -3 for rank 2"},
      {13, 1, "rank 1 would send 21 elements, but its in has 20"},
      {INT64_MAX, 1, "rank 1 would send 9223372036854775807 elements"},
      {7, 2, "rank 2 would receive 15 elements, but its out has room for 14"}};
  run_ranks(GetParam(), 3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    for (const Fault& fault : faults) {
      Communicator comm = world.split(0);
      check_dynamic(comm, *arena, {.max_count = 5});
      Placement placement(*arena, false);
      const Buffer in = placement.add(DataType::f32, Values(20, 1));
      const Buffer out = placement.add(DataType::f32, 14);
      const Buffer in_counts = placement.add(DataType::i64, Values(3, 4));
      const Buffer out_counts = placement.add(DataType::i64, 3);
      if (comm.rank() == 1) std::memcpy(placement.image_of(in_counts) + 16, &fault.count, 8);
      placement.upload();
      world.barrier();
      const Error error =
          expect_error(ErrorCode::mismatch, {"alltoallv_dynamic", fault.words}, [&] {
            comm.alltoallv_dynamic(in, out, in_counts, out_counts, arena->on_stream()).wait();
          });
      EXPECT_EQ(error.ranks(), std::vector{fault.rank});
      expect_error(ErrorCode::mismatch, {fault.words}, [&] { comm.barrier(); });
      placement.download({out, out_counts});
      world.barrier();
    }
  });
}

TEST_P(DynamicCounts, CountStructsAndRefuseBadArguments) {
  struct Token {
    int source, target, index;
  };
  run_ranks(GetParam(), 2, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, kMiB);
    const Buffer in_counts = arena->buffer<int64_t>(0, 2);
    const Buffer out_counts = arena->buffer<int64_t>(2, 2);
    const Buffer in = arena->buffer<Token>(10, 3);
    const Buffer out = arena->buffer<int>(60, 12).as_structs(sizeof(Token));
    const auto refuses = [&](const char* words, Buffer a, Buffer b, Buffer c, Buffer d) {
      expect_error(ErrorCode::invalid_argument, {words},
                   [&] { comm.alltoallv_dynamic(a, b, c, d, arena->on_stream()); });
    };
    refuses("in and out overlap", in, in, in_counts, out_counts);
    refuses("in_counts and out_counts overlap", in, out, in_counts, in_counts);
    refuses("in_counts is i32 x 2", in, out, arena->buffer<int>(0, 2), out_counts);
    refuses("out_counts is i64 x 3", in, out, in_counts, arena->buffer<int64_t>(2, 3));
    refuses("but out is f32", in, arena->buffer<float>(100, 9), in_counts, out_counts);
    refuses("have 12 bytes", in, arena->buffer<uint8_t>(400, 48), in_counts, out_counts);

    const int rank = comm.rank();
    auto* counts = arena->image_as<int64_t>();
    auto* tokens = arena->image_as<Token>();
    counts[0] = 1;
    counts[1] = 2;
    for (int i = 0; i < 3; ++i) tokens[10 + i] = {rank, std::min(i, 1), i};
    arena->upload(1024);
    comm.alltoallv_dynamic(in, out, in_counts, out_counts, arena->on_stream());
    arena->download(1024);
    const int each = rank + 1;
    EXPECT_EQ(std::vector(counts + 2, counts + 4), std::vector<int64_t>(2, each));
    for (int i = 0; i < 2 * each; ++i) {
      const auto [source, target, index] = tokens[20 + i];
      EXPECT_EQ(std::tuple(source, target, index), std::tuple(i / each, rank, rank + i % each));
    }
  });
}

IN_EVERY_LAYOUT(DynamicCounts);

}  // namespace
}  // namespace tutti::test
