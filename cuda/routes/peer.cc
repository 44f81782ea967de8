// One kernel per rank, all running at once, which store to each other's memory.

#include <algorithm>

#include <tutti/cuda/grid.h>

#include "core/thresholds.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/same_gpu_threads.h"

namespace tutti::cuda {
namespace {

// Enough to fill NVLink, and to leave most of the GPU to the model.
constexpr unsigned kBlocksPerGpu = 32;
constexpr unsigned kBlocksOfFullGpu = 128;
constexpr auto kTrialTime = 3s;

class PeerRoute final : public DeviceRoute {
 public:
  explicit PeerRoute(const Setup& setup)
      : forced_(setup.group.settings().algorithm), siblings_(setup) {
    lay_out(setup);
    std::shared_ptr<DeviceMemory> own;
    std::optional<Pinned<Trial>> trial;
    setup.together([&] {
      load_flagged_kernel();
      load_bulk_kernel();
      load_direct_kernel();
      load_exchange_kernels();  // A first message may come while a collective waits.
      own = std::make_shared<DeviceMemory>(setup.device, bytes_);
      trial.emplace();
      const Stream& stream = setup.lane.own_stream(setup.device);
      TUTTI_CHECK(cudaMemsetAsync(own->data(), 0, own->size(), stream.get()));
      stream.synchronize();
    });
    scratch_ = setup.share(own);
    for (int rank = 0; rank < setup.group.size(); ++rank) {
      if (tuning.lose_peer_writes && rank != peers_.rank)
        scratch_[rank] = std::make_shared<DeviceMemory>(setup.device, bytes_);
      peers_.scratch[rank] = scratch_[rank]->data();
    }
    for (const bool flagged : {true, false}) {
      setup.group.barrier(setup.call);
      setup.together([&] { try_out(setup, **trial, flagged); });
    }
  }

  void enqueue(const Call& call, const Plan& plan, const Slot& slot) override {
    siblings_.await(call, siblings_.queued());
    siblings_.await_turn();
    launch(make_task(call, plan, slot), plan, slot.stream);
    siblings_.count_one();
  }

 private:
  struct Trial {
    Status status;
    std::array<uint32_t, 1024> values;
  };

  void launch(const Task& task, const Plan& plan, cudaStream_t stream) const {
    const Algorithm forced = plan.algorithm_or(forced_);
    const size_t arriving = (plan.ranks - 1) * plan.bytes;
    const bool must_split = !plan.has_parts() && forced == Algorithm::two_shot;
    const bool may_split = !plan.has_parts() && forced != Algorithm::one_shot;
    if (!must_split && arriving <= tuning.flagged_bytes) {
      return launch_flagged(task, peers_, false,
                            blocks_for(plan.bytes, kThreads * 8UL, peers_.blocks), stream);
    }
    if (may_split && plan.reduces() && plan.to == Party::all && (must_split || plan.ranks > 2) &&
        plan.bytes <= tuning.flagged_shares_bytes) {
      return launch_flagged(task, peers_, true,
                            blocks_for(plan.bytes, kThreads * 8UL * plan.ranks, peers_.blocks),
                            stream);
    }
    const unsigned blocks = blocks_for(plan.bytes, kTileBytes, peers_.blocks);
    // Two ranks send no more in one shot than in place, and meet once less.
    const bool is_brief = plan.ranks == 2 && !must_split && plan.bytes <= 2 * tuning.flagged_bytes;
    if (plan.in_region != nullptr && !is_brief)
      return launch_direct(task, peers_, views_of(plan), blocks, stream);
    // Shares cost a step. They save nothing where two ranks only copy.
    const bool pays = plan.ranks > 2 ? arriving > 4 * tuning.flagged_bytes
                                     : plan.reduces() && plan.bytes > blocks * peers_.bulk_lane;
    launch_bulk(task, peers_, must_split || (may_split && pays), blocks, stream);
  }

  // All ranks' blocks must fit on their GPUs at once, and their lanes in the scratch memory.
  void lay_out(const Setup& setup) {
    const size_t ranks = setup.group.size();
    const int sharers = most_on_one_gpu(setup.sites);
    const Settings& settings = setup.group.settings();
    unsigned blocks = most_blocks(setup.device, settings, 1.0 / sharers);
    if (sharers == 1 && settings.max_blocks == 0) blocks = std::min(blocks, kBlocksPerGpu);
    const size_t room = setup.scratch_bytes - sizeof(Control);
    const size_t word_lanes = 2 * ranks * Peers::kWordLane;
    blocks = std::min({blocks, kMostBlocks, static_cast<unsigned>(room / 3 / word_lanes)});
    const std::vector<unsigned> limits = setup.group.gather_all(setup.call, blocks);

    peers_.rank = setup.group.rank();
    peers_.blocks = *std::min_element(limits.begin(), limits.end());
    peers_.on_one_gpu = sharers == setup.group.size();
    // A block stands still between its steps. Few blocks can take longer ones in the same cache.
    const size_t times = std::max(1U, kBlocksOfFullGpu / (peers_.blocks * sharers));
    const size_t step = times * tuning.block_step_bytes;
    peers_.prefetches = times > 2;
    const size_t lane = std::min(step, (room / peers_.blocks - word_lanes) / 2) / ranks;
    peers_.bulk_lane = lane >= kTileBytes ? lane / kTileBytes * kTileBytes
                                          : std::max<size_t>(lane / 128 * 128, 128);
    bytes_ = sizeof(Control) + peers_.blocks * (word_lanes + 2 * ranks * peers_.bulk_lane);
  }

  // Some machines advertise peer access and then lose the writes. The trial has a status of its
  // own, so that its failure is not the group's.
  void try_out(const Setup& setup, Trial& trial, bool flagged) {
    const auto ranks = static_cast<uint32_t>(setup.group.size());
    trial.status = {};
    for (uint32_t i = 0; i < trial.values.size(); ++i) trial.values[i] = i * (peers_.rank + 1);
    auto* data = reinterpret_cast<std::byte*>(trial.values.data());
    const Plan plan{{.unit = 4, .ranks = setup.group.size(), .bytes = sizeof trial.values},
                    data,
                    data,
                    {DataType::u32}};
    const Stream& stream = setup.lane.own_stream(setup.device);
    Task task = make_task(setup.call, plan, {stream.get(), &trial.status, 1});
    task.patience_ns = std::chrono::nanoseconds(kTrialTime).count();
    if (flagged)
      launch_flagged(task, peers_, false, 1, stream.get());
    else
      launch_bulk(task, peers_, true, 1, stream.get());
    stream.synchronize();

    if (trial.status.expired != 0)
      fail(ErrorCode::cuda, "in a trial allreduce, another rank's writes did not arrive within {}",
           describe(kTrialTime));
    for (uint32_t i = 0; i < trial.values.size(); ++i) {
      if (trial.values[i] != i * ranks * (ranks + 1) / 2)
        fail(ErrorCode::cuda, "a trial allreduce gave a wrong sum");
    }
  }

  Algorithm forced_;
  Siblings siblings_;
  Peers peers_{};
  size_t bytes_ = 0;
  std::vector<std::shared_ptr<DeviceMemory>> scratch_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_peer_route(const Setup& setup) {
  return std::make_unique<PeerRoute>(setup);
}

}  // namespace tutti::cuda
