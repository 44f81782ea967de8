// One kernel per rank, all running at once, which store to each other's memory.

#include <algorithm>

#include <tutti/cuda/grid.h>

#include "core/test_hooks.h"
#include "cuda/kernels/ll.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/kernels/simple.h"
#include "cuda/kernels/zero_copy.h"
#include "cuda/same_gpu_threads.h"

namespace tutti::cuda {
namespace {

constexpr auto kSelfTestTime = 3s;

class PeerRoute final : public DeviceRoute {
 public:
  explicit PeerRoute(const SetupContext& setup)
      : forced_(setup.host_comm.settings().algorithm), same_gpu_threads_(setup) {
    lay_out(setup);
    std::shared_ptr<DeviceMemory> own;
    std::optional<Pinned<SelfTest>> self_test;
    setup.on_all_ranks([&] {
      load_ll_kernel();
      load_simple_kernel();
      load_zero_copy_kernel();
      load_sendrecv_kernels();  // A first message may come while a collective waits.
      own = std::make_shared<DeviceMemory>(setup.device, bytes_);
      self_test.emplace();
      const Stream& stream = setup.queue.own_stream(setup.device);
      TUTTI_CHECK(cudaMemsetAsync(own->data(), 0, own->size(), stream.get()));
      stream.synchronize();
    });
    scratch_ = setup.share(own);
    for (int rank = 0; rank < setup.host_comm.size(); ++rank) {
      if (test_hooks.lose_peer_writes && rank != peers_.rank)
        scratch_[rank] = std::make_shared<DeviceMemory>(setup.device, bytes_);
      peers_.scratch[rank] = scratch_[rank]->data();
    }
    for (const bool use_ll : {true, false}) {
      setup.host_comm.barrier(setup.call);
      setup.on_all_ranks([&] { run_self_test(setup, **self_test, use_ll); });
    }
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    same_gpu_threads_.await(call, same_gpu_threads_.queued());
    same_gpu_threads_.stagger();
    launch(make_coll_args(call, plan, stream_op), plan, stream_op.stream);
    same_gpu_threads_.count_one();
  }

 private:
  struct SelfTest {
    Status status;
    std::array<uint32_t, 1024> values;
  };

  void launch(const CollArgs& args, const Plan& plan, cudaStream_t stream) const {
    const Algorithm forced = plan.algorithm_or(forced_);
    const size_t arriving = (plan.ranks - 1) * plan.bytes;
    const bool must_split = !plan.has_parts() && forced == Algorithm::two_shot;
    const bool may_split = !plan.has_parts() && forced != Algorithm::one_shot;
    if (!must_split && arriving <= thresholds.ll_bytes) {
      return launch_ll(args, peers_, false, blocks_for(plan.bytes, kThreads * 8UL, peers_.blocks),
                       stream);
    }
    if (may_split && plan.reduces() && plan.to == Role::all && (must_split || plan.ranks > 2) &&
        plan.bytes <= thresholds.ll_two_shot_bytes) {
      return launch_ll(args, peers_, true,
                       blocks_for(plan.bytes, kThreads * 8UL * plan.ranks, peers_.blocks), stream);
    }
    const unsigned blocks = blocks_for(plan.bytes, kTileBytes, peers_.blocks);
    // Two ranks send no more in one shot than in place, and meet once less.
    const bool is_brief =
        plan.ranks == 2 && !must_split && plan.bytes <= thresholds.two_rank_zero_copy_bytes;
    if (plan.in_region != nullptr && !is_brief)
      return launch_zero_copy(args, peers_, peer_ptrs_of(plan), blocks, stream);
    // Shares cost a step. They save nothing where two ranks only copy.
    const bool pays = plan.ranks > 2
                          ? arriving > thresholds.simple_one_shot_bytes
                          : plan.reduces() && plan.bytes > blocks * peers_.simple_slot_bytes;
    launch_simple(args, peers_, must_split || (may_split && pays), blocks, stream);
  }

  // All ranks' blocks must fit on their GPUs at once, and their lanes in the scratch memory.
  void lay_out(const SetupContext& setup) {
    const size_t ranks = setup.host_comm.size();
    const int sharers = max_ranks_per_gpu(setup.peer_infos);
    const Settings& settings = setup.host_comm.settings();
    unsigned blocks = max_blocks_for(setup.device, settings, 1.0 / sharers);
    if (sharers == 1 && settings.max_blocks == 0)
      blocks = std::min(blocks, thresholds.default_blocks);
    const size_t room = setup.scratch_bytes - sizeof(Control);
    const size_t ll_slots_bytes = 2 * ranks * Peers::kLlSlotBytes;
    blocks = std::min({blocks, kMaxBlocks, static_cast<unsigned>(room / 3 / ll_slots_bytes)});
    const std::vector<unsigned> limits = setup.host_comm.gather_all(setup.call, blocks);

    peers_.rank = setup.host_comm.rank();
    peers_.blocks = *std::min_element(limits.begin(), limits.end());
    peers_.on_one_gpu = sharers == setup.host_comm.size();
    // A block stands still between its steps. Few blocks can take longer ones in the same cache.
    const size_t times = std::max(1U, thresholds.full_gpu_blocks / (peers_.blocks * sharers));
    const size_t step = times * thresholds.block_step_bytes;
    peers_.prefetches = times > 2;
    const size_t slot_bytes = std::min(step, (room / peers_.blocks - ll_slots_bytes) / 2) / ranks;
    peers_.simple_slot_bytes = slot_bytes >= kTileBytes
                                   ? slot_bytes / kTileBytes * kTileBytes
                                   : std::max<size_t>(slot_bytes / 128 * 128, 128);
    bytes_ =
        sizeof(Control) + peers_.blocks * (ll_slots_bytes + 2 * ranks * peers_.simple_slot_bytes);
  }

  // Some machines advertise peer access and then lose the writes. The trial has a status of its
  // own, so that its failure is not the group's.
  void run_self_test(const SetupContext& setup, SelfTest& self_test, bool use_ll) {
    const auto ranks = static_cast<uint32_t>(setup.host_comm.size());
    self_test.status = {};
    for (uint32_t i = 0; i < self_test.values.size(); ++i)
      self_test.values[i] = i * (peers_.rank + 1);
    auto* data = reinterpret_cast<std::byte*>(self_test.values.data());
    const Plan plan{{.unit = 4, .ranks = setup.host_comm.size(), .bytes = sizeof self_test.values},
                    data,
                    data,
                    {DataType::u32}};
    const Stream& stream = setup.queue.own_stream(setup.device);
    CollArgs args = make_coll_args(setup.call, plan, {stream.get(), &self_test.status, 1});
    args.timeout_ns = std::chrono::nanoseconds(kSelfTestTime).count();
    if (use_ll)
      launch_ll(args, peers_, false, 1, stream.get());
    else
      launch_simple(args, peers_, true, 1, stream.get());
    stream.synchronize();

    if (self_test.status.expired != 0)
      fail(ErrorCode::cuda, "in a trial allreduce, another rank's writes did not arrive within {}",
           describe(kSelfTestTime));
    for (uint32_t i = 0; i < self_test.values.size(); ++i) {
      if (self_test.values[i] != i * ranks * (ranks + 1) / 2)
        fail(ErrorCode::cuda, "a trial allreduce gave a wrong sum");
    }
  }

  Algorithm forced_;
  SameGpuThreads same_gpu_threads_;
  Peers peers_{};
  size_t bytes_ = 0;
  std::vector<std::shared_ptr<DeviceMemory>> scratch_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_peer_route(const SetupContext& setup) {
  return std::make_unique<PeerRoute>(setup);
}

}  // namespace tutti::cuda
