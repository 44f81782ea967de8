// Options::compression.

#include "core/types.h"
#include "tests/support/model_checks.h"
#include "tests/support/network.h"

namespace tutti::test {
namespace {

using Compressed = LayoutTest;

Compresses compresses_in(const TestLayout& layout, int ranks) {
  // A transport that is forced makes a host of each rank.
  if (layout.config.transport == "tcp" || layout.config.transport == "ucx")
    return Compresses::each_rank;
  // Device layouts leave the route open only where it will be `pinned`.
  const bool is_pinned = layout.config.route == "pinned" || layout.config.route == "auto";
  if (layout.hosts == TestLayout::Hosts::one)
    return layout.device && is_pinned ? Compresses::each_rank : Compresses::nothing;
  if (ranks > 2) return Compresses::each_host;
  return layout.hosts == TestLayout::Hosts::simulated ? Compresses::each_rank : Compresses::nothing;
}

Scenario random_scenario(std::mt19937_64& random, Form form, Compression format, int ranks,
                         size_t max_count) {
  const bool reduces = form == Form::allreduce || form == Form::reduce_scatter;
  return {.form = form,
          .type = format == Compression::bf16 ? DataType::f32 : kModelFloats[random() % 3],
          .op = reduces && random() % 2 == 0 ? Op::avg : Op::sum,
          .count = 1 + random() % max_count,
          .root = static_cast<int>(random() % ranks),
          .in_place = random() % 2 == 0,
          .uneven = random() % 3 == 0,
          .misaligned = random() % 3 == 0,
          .scaled = random() % 4 == 0,
          .async = random() % 4 == 0,
          .seed = random()};
}

constexpr std::array kCompressible{Form::allreduce, Form::reduce_scatter, Form::allgather,
                                   Form::broadcast};

TEST_P(Compressed, CallsMatchTheReferenceAndKeepTheBound) {
  for (const int ranks : {2, 5}) {
    const Compresses compresses = compresses_in(GetParam(), ranks);
    TestLayout layout = GetParam();
    layout.config.reproducible = compresses == Compresses::nothing && !layout.in_rank_order;
    run_ranks(
        layout, ranks,
        [&](Communicator& comm) {
          const auto arena = Arena::make(layout, comm, kMiB);
          std::mt19937_64 random(ranks);
          for (const size_t max_count : {40, 700, 4000}) {
            for (const Form form : kCompressible) {
              for (const Compression format : {Compression::bf16, Compression::int8}) {
                if (compresses == Compresses::nothing && max_count != 700) continue;
                check_compressed(comm, *arena,
                                 random_scenario(random, form, format, ranks, max_count), format,
                                 compresses);
              }
            }
          }
        },
        shrink_chunks);
  }
}

TEST_P(Compressed, RanksThatDifferGetAMismatch) {
  run_ranks(GetParam(), 3, [&](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    for (const Compression odd : {Compression::none, Compression::bf16}) {
      Communicator comm = world.split(0);
      check(comm, *arena, {.count = 5, .exact_values = true});
      const Error error =
          expect_error(ErrorCode::mismatch, {"): compression", "compressed to int8"}, [&] {
            comm.allreduce(
                arena->buffer<float>(0, 50'000),
                arena->on_stream({.compression = comm.rank() == 1 ? odd : Compression::int8}));
            arena->download(16);
            comm.barrier();
          });
      EXPECT_EQ(error.ranks(), std::vector{1});
      arena->download(16);
      world.barrier();
    }
  });
}

IN_EVERY_LAYOUT(Compressed);

TEST(Compression, LeavesDataExactWhereItWouldNotPay) {
  TestLayout tcp = layout("network_tcp");
  for (const bool reproducible : {false, true}) {
    tcp.config.reproducible = reproducible;
    run_ranks(tcp, 2, [&](Communicator& comm) {
      const auto arena = Arena::make(tcp, comm, kMiB);
      const auto gather = [&](DataType type, size_t count, Compression format, bool pays) {
        check_compressed(comm, *arena, {.form = Form::allgather, .type = type, .count = count},
                         format, pays ? Compresses::each_rank : Compresses::nothing);
      };
      gather(DataType::f32, 2047, Compression::int8, false);
      gather(DataType::f32, 2048, Compression::int8, !reproducible);
      gather(DataType::f16, 9000, Compression::bf16, false);
      gather(DataType::f8e5m2, 9000, Compression::int8, false);
    });
  }
}

TEST(Compression, IsRefusedWhereItHasNoMeaning) {
  run_ranks(layout("memory"), 1, [](Communicator& comm) {
    std::vector<float> floats(8);
    std::vector<double> doubles(8);
    std::vector<int> ints(8);
    const Options int8{.compression = Compression::int8};
    const auto refuses = [](const char* words, const std::function<void()>& call) {
      expect_error(ErrorCode::invalid_argument, {"compression", words}, call);
    };
    refuses("not i32", [&] { comm.allreduce(ints, int8); });
    refuses("not f64", [&] { comm.broadcast(doubles, 0, int8); });
    refuses("not max",
            [&] { comm.allreduce(floats, {.op = Op::max, .compression = Compression::bf16}); });
    refuses("unknown (7)", [&] { comm.allreduce(floats, {.compression = Compression{7}}); });
    refuses("only allreduce", [&] { comm.reduce(floats, floats, 0, int8); });
    refuses("only allreduce", [&] { comm.alltoall(floats, floats, int8); });
    refuses("only allreduce", [&] { comm.allreduce_batch({floats}, int8); });
    refuses("only allreduce", [&] { comm.send(floats, 0, int8); });
  });
}

TEST(Compression, SavesItsShareOfTheBytesBetweenHosts) {
  SKIP_WITHOUT(layout("namespaces"));
  run_ranks(layout("namespaces"), 4, [](Communicator& comm) {
    std::vector<float> values(300'000, 1);
    const auto bytes_of = [&](Compression format) {
      comm.barrier();
      const double before = bytes_sent(0);
      comm.barrier();
      comm.allreduce(values, {.compression = format});
      comm.barrier();
      const double after = bytes_sent(0);
      comm.barrier();  // A peer that left would close the connections, with their counters.
      return after - before;
    };
    const double plain = bytes_of(Compression::none);
    EXPECT_NEAR(bytes_of(Compression::bf16) / plain, 0.5, 0.01);
    EXPECT_NEAR(bytes_of(Compression::int8) / plain, 33. / 128, 0.01);
    EXPECT_EQ(values, std::vector<float>(values.size(), 64));
  });
}

TEST(Compression, NamesARankThatDiesInMidCall) {
  run_ranks(as_processes(layout("network_tcp")), 3,
            [](Communicator& comm) {
              std::vector<float> values(100'000);
              const Error error = expect_error(ErrorCode::peer_lost, {"rank 1"}, [&] {
                const std::jthread fault = inject_fault(comm, 1, die);
                while (true) comm.allreduce(values, {.compression = Compression::int8});
              });
              EXPECT_EQ(error.ranks(), std::vector{1});
            },
            {}, {1});
}

}  // namespace
}  // namespace tutti::test
