// tutti-status on ranks that wait inside a graph's replay.

#include <tutti/cuda.h>

#include "tests/cuda/kernels.h"
#include "tests/support/arena.h"
#include "tests/tools/observed_job.h"

namespace tutti::test {
namespace {

TEST(GpuStatus, NamesTheRankThatMissedAReplay) {
  const TestLayout peer = layout("peer_processes");
  SKIP_WITHOUT(peer);
  SKIP_WITHOUT_PEER_ACCESS();
  constexpr int kLate = 2;
  ObservedJob job(4);
  job.run(
      [&](int rank) {
        Communicator comm = job.connect(rank, peer.config);
        const auto arena = Arena::make(peer, comm, kKiB);
        comm.prepare({cuda::current_device()});
        cudaStream_t stream = arena->stream().get();
        const auto graph =
            capture(stream, [&] { comm.allreduce(arena->buffer<int>(0, 1), arena->on_stream()); });
        cudaGraphExec_t replay = nullptr;
        TUTTI_CHECK(cudaGraphInstantiate(&replay, graph.get()));
        for (int round = 0; round < 2; ++round) {
          if (round == 1 && rank == kLate) job.sleep_until_released();
          *arena->image_as<int>() = rank + round;
          arena->upload(4);
          TUTTI_CHECK(cudaGraphLaunch(replay, stream));
          arena->download(4);
          EXPECT_EQ(*arena->image_as<int>(), 6 + 4 * round);
        }
      },
      [&] {
        job.expect_status(0, [&](const ObservedJob::Json& status) {
          return status["waits_lead_to"] == ObservedJob::Json{kLate} &&
                 status.dump().find("allreduce") != std::string::npos &&
                 status["states"][0]["ranks"].size() == 3;
        });
        std::this_thread::sleep_for(1s);
        const std::string text = job.expect_status(3, [&](const ObservedJob::Json& status) {
          return status["waits_lead_to"] == ObservedJob::Json{kLate};
        });
        EXPECT_PRED_FORMAT2(testing::IsSubstring, "its graph was not replayed", text);
      });
}

}  // namespace
}  // namespace tutti::test
