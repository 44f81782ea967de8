// The norm, dynamic counts and compression in graphs, after a failure, and in each kernel.

#include <cmath>

#include <tutti/cuda.h>

#include "core/types.h"
#include "tests/cuda/graph.h"
#include "tests/cuda/nccl_layout.h"
#include "tests/support/dispatches.h"
#include "tests/support/model_checks.h"

namespace tutti::test {
namespace {

// Captures the first call that it is given, and replays that in place of each.
class Replayer {
 public:
  Replayer(Communicator& comm, Arena& arena) : comm_(comm), stream_(arena.stream()) {}

  Caller caller() {
    return [this](const std::function<Work()>& call) {
      if (!graph_) {
        comm_.barrier();  // Making a graph can wait for another thread's kernel.
        graph_.emplace(stream_.get(), call);
        comm_.barrier();
      }
      graph_->launch(stream_);
    };
  }

 private:
  Communicator& comm_;
  StreamView stream_;
  std::optional<Graph> graph_;
};

using ModelGraphs = RouteTest;

TEST_P(ModelGraphs, EachReplayHasOtherCountsAndData) {
  const bool exact = !GetParam().in_rank_order;
  const bool compresses = GetParam().name == "pinned" || GetParam().name == "staged";
  for (const int ranks : {1, 3}) {
    if (ranks == 1 && GetParam().name != "peer") continue;
    const auto body = [&](Communicator& comm) {
      const auto arena = Arena::make(GetParam(), comm, kMiB);
      comm.prepare({cuda::current_device()});
      Replayer dynamic(comm, *arena);
      Replayer norm(comm, *arena);
      Replayer compressed(comm, *arena);
      for (uint64_t seed = 2; seed <= 8; seed += 2) {
        check_dynamic(comm, *arena, {.max_count = 1500, .capacity = 4500, .seed = seed},
                      dynamic.caller());
        check_norm(comm, *arena, {.rows = 2, .row_length = 200, .exact_sums = exact, .seed = seed},
                   norm.caller());
        if (seed == 4) check_dynamic(comm, *arena, {.max_count = 900, .seed = 5});
        if (!compresses) continue;
        check_compressed(comm, *arena, {.count = 3001, .seed = seed}, Compression::int8,
                         Compresses::each_rank, compressed.caller());
      }
      comm.barrier();
    };
    run(ranks, body, true);
  }
}

// The program makes no call that could throw, so the output must show the failure, and the host
// must learn of it unasked.
TEST_P(ModelGraphs, BadCountsInAReplayLeaveNanAndFailEveryRank) {
  run(3, [](Communicator& world) {
    const auto arena = Arena::make(GetParam(), world, kMiB);
    Communicator comm = world.split(0);
    comm.prepare({cuda::current_device()});
    Placement placement(*arena, false);
    const Buffer in = placement.add(DataType::f32, Values(9, 1));
    const Buffer out = placement.add(DataType::f32, 6);
    const Buffer in_counts = placement.add(DataType::i64, Values{2, comm.rank() == 0 ? 3. : 2., 2});
    const Buffer out_counts = placement.add(DataType::i64, 3);
    placement.upload();
    Replayer replayer(world, *arena);
    replayer.caller()(
        [&] { return comm.alltoallv_dynamic(in, out, in_counts, out_counts, arena->on_stream()); });
    placement.download({out, out_counts});
    EXPECT_EQ(compare_values(placement.values_of(out), Values(6, NAN)), "");
    EXPECT_EQ(placement.values_of(out_counts), Values(3, 0));
    const Error error = expect_error(ErrorCode::mismatch, {"rank 1 would receive 7 elements"}, [&] {
      while (true) comm.barrier();
    });
    EXPECT_EQ(error.ranks(), std::vector{1});
    world.barrier();
  });
}

ON_EVERY_ROUTE(ModelGraphs);

using ModelKernels = LayoutTest;

TEST_P(ModelKernels, EachGivesTheReferencesBits) {
  const Dispatches dispatches;
  TestLayout layout = dispatches.tracing(GetParam());
  layout.config.max_blocks = 2;
  run_ranks(
      layout, 3,
      [&](Communicator& comm) {
        const auto arena = Arena::make(layout, comm, kMiB);
        for (const DataType type : kModelFloats) {
          for (const auto& [rows, length] :
               {std::pair<size_t, size_t>{3, 60}, {7, 203}, {2, 4500}, {9, 16}, {1, 29}})
            check_norm(comm, *arena,
                       {type, rows, length, rows == 7, rows == 2, false, false, rows});
        }
        check_dynamic(comm, *arena, {.max_count = 5000, .multiple = 8, .seed = 1});
      },
      shrink_chunks);
  const std::set<std::string> kernels = dispatches.kernels(0);
  for (const char* kernel : {"norm_in_one_step", "simple_norm", "local_norm", "dynamic"})
    EXPECT_TRUE(kernels.contains(kernel)) << kernel;
  EXPECT_EQ(kernels.contains("ll_norm"),
            layout.name == "peer" && has_peer_access() && holds_in_child(runs_code_for_hopper));
}

// On `peer`, a row then has a cluster of 8, 4 or 2 blocks, and a thread has one word or two.
TEST_P(ModelKernels, TakeTheFewRowsOfDecoding) {
  for (const int ranks : {2, 3, 5}) {
    run_ranks(GetParam(), ranks, [&](Communicator& comm) {
      const auto arena = Arena::make(GetParam(), comm, 4 * kMiB);
      uint64_t seed = 0;
      for (const size_t rows : {1, 7, 15, 32}) {
        for (const size_t length : {2047, 4096, 4097, 8191}) {
          const DataType type = kModelFloats[++seed % kModelFloats.size()];
          check_norm(comm, *arena,
                     {type, rows, length, seed % 2 == 0, seed % 5 < 2, false, false, seed});
        }
      }
    });
  }
}

// With the thresholds and the grids of production.
TEST_P(ModelKernels, TakeTheSizesOfALargeModel) {
  if (is_emulated()) GTEST_SKIP() << "the emulator is too slow for these sizes";
  for (const int ranks : {2, 8}) {
    run_ranks(GetParam(), ranks, [&](Communicator& comm) {
      const auto arena = Arena::make(GetParam(), comm, 128 * kMiB);
      for (const size_t rows : {1, 9, 32, 130})
        check_norm(comm, *arena,
                   {.rows = rows, .row_length = rows == 9 ? 8192U : 4096U, .seed = rows});
      for (uint64_t seed = 0; seed < 3; ++seed)
        check_dynamic(comm, *arena,
                      {.max_count = size_t{128} * 7168, .multiple = 7168, .seed = seed});
      if (GetParam().name != "pinned") return;
      check_compressed(comm, *arena, {.type = DataType::bf16, .count = 600'001}, Compression::int8,
                       Compresses::each_rank);
    });
  }
}

TEST_P(ModelKernels, ThatAreAbortedLeaveNan) {
  run_ranks(
      GetParam(), 2,
      [&](Communicator& world) {
        const auto arena = Arena::make(GetParam(), world, kMiB);
        for (const size_t length : {8, 3000, 3001}) {
          Communicator comm = world.split(0);
          comm.prepare({cuda::current_device()});
          Placement placement(*arena, false);
          const Buffer data = placement.add(DataType::f32, Values(length, 1));
          const Buffer residual = placement.add(DataType::f32, Values(length, 2));
          const Buffer weight = placement.add(DataType::f32, Values(length, 3));
          placement.upload();
          world.barrier();
          if (comm.rank() == 0 && length == 3001)
            comm.allreduce(data, arena->on_stream({.compression = Compression::int8}));
          else if (comm.rank() == 0)
            comm.allreduce_rms_norm(data, residual, weight, data, 0, arena->on_stream());
          world.barrier();
          if (comm.rank() == 1) comm.abort();
          placement.download({data, residual});
          EXPECT_EQ(
              compare_values(placement.values_of(data), Values(length, comm.rank() == 0 ? NAN : 1)),
              "");
          world.barrier();
        }
      },
      shrink_chunks);
}

INSTANTIATE_TEST_SUITE_P(Gpu, ModelKernels, testing::Values(layout("peer"), layout("pinned")),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tutti::test
