#include "cuda/setup/peer_self_test.h"

#include "cuda/kernels/ll.h"
#include "cuda/kernels/simple.h"

namespace tutti::cuda {
namespace {
constexpr auto kSelfTestTime = 3s;
}  // namespace

void PeerSelfTest::run(const SetupContext& setup, const Peers& peers) {
  for (const bool use_ll : {true, false}) {
    if (use_ll && setup.host_comm.size() > kMaxLlRanks) continue;
    setup.barrier();
    setup.on_all_ranks([&] { check_allreduce(setup, peers, use_ll); });
  }
}

void PeerSelfTest::check_allreduce(const SetupContext& setup, const Peers& peers, bool use_ll) {
  const auto ranks = static_cast<uint32_t>(setup.host_comm.size());
  auto& [status, values] = *memory_;
  status = {};
  for (uint32_t i = 0; i < values.size(); ++i) values[i] = i * (peers.rank + 1);
  auto* data = reinterpret_cast<std::byte*>(values.data());
  const Plan plan{{.unit = 4, .ranks = setup.host_comm.size(), .bytes = sizeof values},
                  data,
                  data,
                  {DataType::u32}};
  const Stream stream(setup.device);
  CollArgs args = make_coll_args(setup.call, plan, {stream.get(), &status, 1});
  args.timeout_ns = std::chrono::nanoseconds(kSelfTestTime).count();
  if (use_ll)
    launch_ll(args, peers, false, 1, stream.get());
  else
    launch_simple(args, peers, {peers.simple_slot_bytes, true}, 1, stream.get());
  stream.synchronize();

  if (status.expired != 0)
    fail(ErrorCode::cuda, "in the self-test, another rank's writes did not arrive within {}",
         describe(kSelfTestTime));
  for (uint32_t i = 0; i < values.size(); ++i) {
    if (values[i] != i * ranks * (ranks + 1) / 2)
      fail(ErrorCode::cuda, "the self-test's allreduce gave a wrong sum");
  }
}

}  // namespace tutti::cuda
