// The `peer` route, like NCCL's P2P transport: each rank launches one kernel for a call, and the
// kernels run at the same time and store to each other's scratch memory. Nothing on the host takes
// part once the kernel is queued. cuda/setup/kernel_choice.cc picks the kernel.
//
// The `pinned` route, like NCCL's SHM transport, runs the same kernels on scratch memory that is
// pinned host memory, and so needs no peer access.

#include <algorithm>

#include "collective/routes/multi_buffer.h"
#include "collective/routes/norm_route.h"
#include "core/test_hooks.h"
#include "cuda/dynamic_relay.h"
#include "cuda/kernels/compressed.h"
#include "cuda/kernels/ll.h"
#include "cuda/kernels/norm.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/kernels/simple.h"
#include "cuda/kernels/zero_copy.h"
#include "cuda/routes/route.h"
#include "cuda/same_gpu_threads.h"
#include "cuda/setup/gpu_share.h"
#include "cuda/setup/kernel_choice.h"
#include "cuda/setup/peer_self_test.h"
#include "transport/topology/topology.h"

namespace tutti::cuda {
namespace {

class PeerRoute final : public DeviceRoute {
 public:
  PeerRoute(const SetupContext& setup, RouteKind kind)
      : kind_(kind),
        forced_(setup.host_comm.settings().algorithm),
        over_pcie_(slowest_link(setup.peer_infos) > GpuLink::nvlink),
        // Where a trial chooses between the two routes, its winner must not change any result.
        compresses_(kind == RouteKind::pinned &&
                    (setup.host_comm.settings().route == RouteKind::pinned ||
                     slowest_link(setup.peer_infos) != GpuLink::through_cpu)),
        same_gpu_threads_(setup, test_hooks.gpus_share_queues),
        gpu_share_(setup.peer_infos, setup.host_comm.rank()) {
    const size_t bytes = lay_out(setup);
    setup.on_all_ranks([&] {
      load_ll_kernels(setup.host_comm.size());
      load_ll_sum_kernels(setup.host_comm.size());
      load_simple_kernel();
      load_simple_batch_kernel();
      load_zero_copy_kernel();
      load_fused_norm_kernels();
      // Polling whole rows across PCIe would be slower than a barrier.
      has_ll_norm_ = kind == RouteKind::peer && load_ll_norm_kernels(setup.host_comm.size());
      load_dynamic_kernel();
      if (compresses_) load_compressed_kernel();
      load_sendrecv_kernels();  // A first message may come while a collective waits.
      self_test_.emplace();
    });
    has_ll_norm_ = setup.all_agree(has_ll_norm_);
    peers_.in_host_memory() ? share_host_scratch(setup, bytes) : share_device_scratch(setup, bytes);
    self_test_->run(setup, peers_);
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    same_gpu_threads_.take_step(call, [&] {
      // A stage of a hierarchical norm has its Call, but not its buffers.
      if (call.collective == Collective::allreduce_rms_norm && !plan.whole.buffers.empty())
        launch_with_norm(call, plan, stream_op);
      else if (call.collective == Collective::alltoallv_dynamic)
        launch_with_counts(call, plan, stream_op);
      else if (plan.is_compressed() && compresses_ &&
               plan.whole_bytes() >= thresholds.pinned_compressed_bytes)
        launch_with_compression(call, plan, stream_op);
      else
        launch(call, plan, stream_op);
    });
  }

  bool enqueue_batch(const Call& call, const Plan& plan, std::span<const BufferRef> buffers,
                     const StreamOp& stream_op) override {
    const auto choice =
        choose_batch_kernel(plan, buffers, plan.algorithm_or(forced_), layout(), thresholds);
    if (!choice) return false;
    BatchArgs batch;
    batch.count = 0;
    size_t end = 0;
    for (const BufferRef& buffer : buffers) {
      if (buffer.bytes == 0) continue;
      batch.buffers[batch.count++] = {buffer.data, {end, buffer.bytes}};
      end += round_up(buffer.bytes, kMinBlockBytes);
    }
    plan.log_dispatch(call, {name(kind_), name(choice->algorithm), choice->name, choice->blocks});
    const CollArgs args = make_coll_args(call, in_place_on(plan, nullptr, end), stream_op);
    same_gpu_threads_.take_step(call, [&] {
      launch_simple_batch(args, peers_, steps_of(*choice), batch, choice->blocks, stream_op.stream);
    });
    return true;
  }

  // An alltoallv, whose parts lie in rank order.
  void exchange(P2pEngine& /*host_p2p*/, const Call& call, const Exchange& exchange,
                const StreamOp& stream_op) override {
    DynamicArgs counts{nullptr, nullptr, 0, 0, size_of(call.type), {}, {}};
    Plan plan{{.ranks = static_cast<int>(exchange.ops.size() / 2)}};
    for (const P2pOp& op : exchange.ops) {
      (op.sending ? counts.sent : counts.expected)[op.peer] =
          static_cast<int64_t>(op.bytes / counts.element);
      (op.sending ? counts.in_bytes : counts.out_bytes) += op.bytes;
      if (op.peer == 0 && op.sending) plan.in = op.data;
      if (op.peer == 0 && !op.sending) plan.out = op.data;
    }
    plan.bytes = counts.in_bytes;
    same_gpu_threads_.take_step(call, [&] {
      launch_dynamic(make_coll_args(call, plan, stream_op), peers_, counts, stream_op.stream);
    });
  }

  bool has_model_kernels() const override { return true; }
  const ReplayCounts* replay_counts() const override { return &peers_.control->replayed; }

  void suspend() override {
    for (const auto& memory : scratch_) memory->unmap();
  }
  void resume(const SetupContext& setup) override {
    if (!scratch_.empty()) return setup.share_again(scratch_);
    setup.clear(&peers_.control->replayed, sizeof(ReplayCounts));
  }

 private:
  PeerLayout layout() const {
    return {peers_.blocks, peers_.simple_slot_bytes, over_pcie_, peers_.in_host_memory(),
            has_ll_norm_};
  }
  template <class Kernel>
  static SimpleSteps steps_of(const ChoiceOf<Kernel>& choice) {
    return {static_cast<uint32_t>(choice.step_bytes), choice.algorithm == Algorithm::two_shot};
  }

  void launch(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    const KernelChoice choice =
        choose_kernel(plan, plan.algorithm_or(forced_), layout(), thresholds);
    const bool is_zero_copy = choice.kernel == PeerKernel::zero_copy;
    plan.log_dispatch(call, {name(kind_), is_zero_copy ? kZeroCopyName : name(choice.algorithm),
                             choice.name, choice.blocks});
    const CollArgs args = make_coll_args(call, plan, stream_op);
    const bool two_shot = choice.algorithm == Algorithm::two_shot;
    switch (choice.kernel) {
      case PeerKernel::ll_sum:
        return launch_ll_sum(args, peers_, two_shot, choice.blocks, stream_op.stream);
      case PeerKernel::ll:
        return launch_ll(args, peers_, two_shot, choice.blocks, stream_op.stream);
      case PeerKernel::simple:
        return launch_simple(args, peers_, steps_of(choice), choice.blocks, stream_op.stream);
      case PeerKernel::zero_copy:
        return launch_zero_copy(args, peers_, peer_ptrs_of(plan), tile_counter(args, stream_op),
                                choice.blocks, stream_op.stream);
    }
  }

  void launch_with_norm(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    const NormArgs norm = norm_args_of(call, plan);
    const std::optional<NormKernelChoice> choice =
        choose_norm_kernel(plan, norm.rows, forced_, layout(), thresholds);
    if (!choice) {
      StreamOp first = stream_op;  // It still counts the replays.
      first.completion_id = 0;
      launch(call, plan.step_on(plan, plan.in, plan.out), first);
      return queue_local_norm(call, plan, stream_op);
    }
    plan.log_dispatch(call, {name(kind_), name(choice->algorithm), choice->name, choice->blocks});
    const CollArgs args = make_coll_args(call, plan, stream_op);
    switch (choice->kernel) {
      case NormKernel::ll:
        return launch_ll_norm(args, peers_, norm, choice->blocks, stream_op.stream);
      case NormKernel::one_step:
        return launch_norm_in_one_step(args, peers_, norm, choice->blocks, stream_op.stream);
      case NormKernel::simple:
        return launch_simple_norm(args, peers_, norm, steps_of(*choice), choice->blocks,
                                  stream_op.stream);
    }
  }

  void launch_with_counts(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    plan.log_dispatch(call, {name(kind_), name(Algorithm::one_shot), "dynamic", peers_.blocks});
    const DynamicArgs dynamic = make_dynamic_args(call, plan);
    CollArgs args = make_coll_args(call, plan, stream_op);
    args.is_long = is_long(dynamic.in_bytes);
    launch_dynamic(args, peers_, dynamic, stream_op.stream);
  }

  void launch_with_compression(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    const KernelChoice choice = choose_compressed_kernel(plan, layout(), thresholds);
    plan.log_dispatch(call,
                      {name(kind_), compressed_name(plan.compression), choice.name, choice.blocks});
    launch_compressed(make_coll_args(call, plan, stream_op), peers_, plan.compression,
                      choice.step_bytes / plan.unit, choice.blocks, stream_op.stream);
  }

  // Between GPUs the link is the limit, and claiming tiles would only hold up the warps.
  uint32_t* tile_counter(const CollArgs& args, const StreamOp& stream_op) {
    if (!args.is_long || !peers_.on_one_gpu()) return nullptr;
    if (!stream_op.is_captured()) return &peers_.control->tile_counter;
    if (graph_counters_ == Control::kGraphCounters) return nullptr;
    return &peers_.control->graph_tile_counters[graph_counters_++];
  }

  // Chooses the number of blocks and the size of their slots, and returns the bytes of a rank's
  // scratch memory. Kernels wait for each other, so all ranks' blocks must fit on their GPUs at
  // once.
  size_t lay_out(const SetupContext& setup) {
    const size_t ranks = setup.host_comm.size();
    const int ranks_per_gpu = max_ranks_per_gpu(setup.peer_infos);
    const Settings& settings = setup.host_comm.settings();
    const bool is_pinned = kind_ == RouteKind::pinned;
    // A rank that asks for more blocks than its share may have a block for each multiprocessor.
    const bool is_chosen = ranks_per_gpu == 1 && settings.max_blocks > 0;
    unsigned blocks =
        max_blocks_for(setup.device, settings, is_chosen ? 1 : gpu_share_.blocks_per_processor());
    if (is_pinned) {
      const unsigned share = thresholds.pinned_total_blocks / setup.host_comm.size();
      blocks = std::min(blocks, std::max(thresholds.pinned_blocks, share));
    }
    if (ranks_per_gpu == 1 && settings.max_blocks == 0)
      blocks = std::min(blocks, thresholds.default_blocks);
    const size_t room =
        is_pinned ? SIZE_MAX : setup.scratch_bytes - sizeof(Control) - sizeof(SyncFlags);
    const size_t ll_slots_bytes = 2 * ranks * Peers::kLlSlotBytes;
    blocks = std::min<size_t>({blocks, kMaxBlocks, room / 3 / ll_slots_bytes});
    const std::vector<unsigned> limits = setup.gather_all(blocks);

    peers_.rank = setup.host_comm.rank();
    peers_.blocks = *std::min_element(limits.begin(), limits.end());
    peers_.medium = ranks_per_gpu == setup.host_comm.size() ? Medium::one_gpu : Medium::own_gpus;
    if (is_pinned) peers_.medium = Medium::host;
    peers_.max_polled_bytes = is_pinned ? thresholds.pinned_polled_bytes : UINT32_MAX;
    // A block idles at each barrier. With fewer blocks, give each a larger chunk per step; the
    // total still fits in L2.
    const size_t step_multiple =
        std::max(1U, thresholds.full_gpu_blocks / (peers_.blocks * ranks_per_gpu));
    const size_t pinned_step = thresholds.pinned_step_bytes * thresholds.pinned_blocks /
                               std::max(peers_.blocks, thresholds.pinned_blocks);
    const size_t step = is_pinned ? pinned_step : step_multiple * thresholds.block_step_bytes;
    peers_.prefetches = step_multiple > 2 && !is_pinned;
    const size_t slot_bytes = std::min(step, (room / peers_.blocks - ll_slots_bytes) / 2) / ranks;
    peers_.simple_slot_bytes = slot_bytes >= kMinBlockBytes
                                   ? slot_bytes / kMinBlockBytes * kMinBlockBytes
                                   : std::max<size_t>(slot_bytes / 128 * 128, 128);
    return sizeof(SyncFlags) +
           peers_.blocks * (ll_slots_bytes + 2 * ranks * peers_.simple_slot_bytes);
  }

  // A rank's Control and scratch memory are one allocation.
  void share_device_scratch(const SetupContext& setup, size_t bytes) {
    std::shared_ptr<DeviceMemory> own;
    setup.on_all_ranks([&] {
      own = std::make_shared<DeviceMemory>(setup.device, sizeof(Control) + bytes);
      setup.clear(own->data(), own->size());
    });
    scratch_ = setup.share(own);
    peers_.control = reinterpret_cast<Control*>(own->data());
    for (int rank = 0; rank < setup.host_comm.size(); ++rank) {
      if (test_hooks.lose_peer_writes && rank != peers_.rank)
        scratch_[rank] = std::make_shared<DeviceMemory>(setup.device, own->size());
      peers_.scratch[rank] = scratch_[rank]->data() + sizeof(Control);
    }
  }

  // Each rank's part lies on its GPU's NUMA node, so it must be placed before any rank pins it.
  void share_host_scratch(const SetupContext& setup, size_t bytes) {
    const size_t each = round_up(bytes, Budget::kPage);
    Mapping pages = setup.share_segment(setup.host_comm.size() * each);
    for (int rank = 0; rank < setup.host_comm.size(); ++rank)
      peers_.scratch[rank] = pages.data() + rank * each;
    setup.on_all_ranks([&] {
      Topology::of_this_host().place_near(pci_bus_id(setup.device), peers_.scratch[peers_.rank],
                                          each);
    });
    setup.on_all_ranks([&] {
      if (test_hooks.lacks_pinned_memory) fail(ErrorCode::cuda, "there is no pinned memory");
      host_scratch_.emplace(std::move(pages));
      peers_.control = control_.emplace(1, setup.device).data();
      setup.clear(peers_.control, sizeof(Control));
    });
  }

  RouteKind kind_;
  Algorithm forced_;
  bool over_pcie_;
  bool compresses_;
  bool has_ll_norm_ = false;
  SameGpuThreads same_gpu_threads_;
  GpuShare gpu_share_;
  // Kept, since unpinning waits for the GPU and holds up other threads' launches, for which another
  // communicator's kernel may be waiting.
  std::optional<PeerSelfTest> self_test_;
  Peers peers_{};
  unsigned graph_counters_ = 0;                         // How many are taken.
  std::vector<std::shared_ptr<DeviceMemory>> scratch_;  // On `peer`.
  std::optional<Pinned<std::byte>> host_scratch_;       // These two on `pinned`.
  std::optional<DeviceBuffer<Control>> control_;
};

// A rank that is merely late fails the self-test too, so there is a second try.
std::unique_ptr<DeviceRoute> make_in_two_tries(const SetupContext& setup, RouteKind kind) try {
  return std::make_unique<PeerRoute>(setup, kind);
} catch (const Unusable&) {
  return std::make_unique<PeerRoute>(setup, kind);
}

}  // namespace

std::unique_ptr<DeviceRoute> make_peer_route(const SetupContext& setup) {
  return make_in_two_tries(setup, RouteKind::peer);
}

std::unique_ptr<DeviceRoute> make_pinned_route(const SetupContext& setup) {
  return make_in_two_tries(setup, RouteKind::pinned);
}

}  // namespace tutti::cuda
