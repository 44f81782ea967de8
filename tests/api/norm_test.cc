// allreduce_rms_norm.

#include <cmath>

#include "core/types.h"
#include "tests/support/model_checks.h"

namespace tutti::test {
namespace {

using Norm = LayoutTest;

TEST_P(Norm, MatchesTheReference) {
  for (const int ranks : {1, 2, 5}) {
    run_ranks(
        GetParam(), ranks,
        [&](Communicator& comm) {
          const auto arena = Arena::make(GetParam(), comm, kMiB);
          std::mt19937_64 random(ranks);
          for (const size_t length : {1, 7, 8, 64, 100, 576, 1001, 2048, 4104, 8203}) {
            check_norm(comm, *arena,
                       {.type = kModelFloats[random() % 3],
                        .rows = 1 + random() % std::clamp<size_t>(3000 / length, 2, 40),
                        .row_length = length,
                        .in_place = random() % 2 == 0,
                        .misaligned = random() % 3 == 0,
                        .exact_sums = !GetParam().in_rank_order,
                        .async = random() % 3 == 0,
                        .seed = random()});
          }
          check_norm(comm, *arena, {.rows = 0, .row_length = 8});
        },
        shrink_chunks);
  }
}

// The reference takes each row alone, so whatever matches it does not depend on the other rows.
TEST_P(Norm, GivesARowTheSameBitsAmongAnyNumber) {
  TestLayout layout = GetParam();
  layout.config.reproducible = !layout.in_rank_order;
  run_ranks(layout, 3, [&](Communicator& comm) {
    const auto arena = Arena::make(GetParam(), comm, 4 * kMiB);
    for (const size_t rows : {1, 2, 31, 256, 4096}) {
      if (rows > 256 && is_emulated()) continue;
      check_norm(comm, *arena, {.rows = rows, .row_length = rows > 256 ? 8U : 40U, .seed = rows});
    }
  });
}

TEST_P(Norm, RefusesBadArgumentsAndNamesADisagreement) {
  run_ranks(GetParam(), 3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    std::memset(arena->image, 0, 4096);
    arena->upload(4096);
    const auto floats = [&](size_t first, size_t count) {
      return arena->buffer<float>(first, count);
    };
    const Buffer in = floats(0, 24);
    const Buffer residual = floats(100, 24);
    const Buffer weight = floats(200, 8);
    const Buffer ints = arena->buffer<int>(300, 8);
    const Options options = arena->on_stream();
    const auto refuses = [&](const char* words, Buffer a, Buffer b, Buffer c, Buffer d,
                             float epsilon = 0, const Options& odd = {}) {
      expect_error(ErrorCode::invalid_argument, {words},
                   [&] { world.allreduce_rms_norm(a, b, c, d, epsilon, arena->on_stream(odd)); });
    };
    refuses("not whole rows", in, residual, floats(200, 7), in);
    refuses("weight, which has 0", in, residual, floats(200, 0), in);
    refuses("residual has 16", in, floats(100, 16), weight, in);
    refuses("but weight is i32", in, residual, ints, in);
    refuses("not i32", ints, arena->buffer<int>(400, 8), arena->buffer<int>(500, 8), ints);
    refuses("out and in overlap", in, residual, weight, floats(8, 24));
    refuses("residual and out overlap", in, residual, weight, residual);
    refuses("residual and weight overlap", in, residual, floats(100, 8), in);
    refuses("weight is null", in, residual, {static_cast<float*>(nullptr), 8}, in);
    refuses("epsilon is -1", in, residual, weight, in, -1);
    refuses("epsilon is nan", in, residual, weight, in, NAN);
    refuses("no other op", in, residual, weight, in, 0, {.op = Op::max});
    refuses("take compression", in, residual, weight, in, 0, {.compression = Compression::int8});

    for (const bool by_epsilon : {true, false}) {
      Communicator comm = world.split(0);
      check_norm(comm, *arena, {.exact_sums = true});
      const bool is_odd = comm.rank() == 1;
      const Error error = expect_error(
          ErrorCode::mismatch,
          {by_epsilon ? "): epsilon" : "): row length", "f32 x 24", "rows of 8, epsilon 0.5"}, [&] {
            comm.allreduce_rms_norm(in, residual, floats(200, is_odd && !by_epsilon ? 4 : 8), in,
                                    is_odd && by_epsilon ? 0.25F : 0.5F, options);
            arena->download(16);
            comm.barrier();
          });
      EXPECT_EQ(error.ranks(), std::vector{1});
      arena->download(16);
      world.barrier();
    }
  });
}

IN_EVERY_LAYOUT(Norm);

}  // namespace
}  // namespace tutti::test
