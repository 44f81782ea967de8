// The `peer` route, like NCCL's P2P transport: each rank launches one kernel for a call, and the
// kernels run at the same time and store to each other's scratch memory. Nothing on the host takes
// part once the kernel is queued. cuda/setup/kernel_choice.cc picks the kernel.

#include <algorithm>

#include "core/test_hooks.h"
#include "cuda/kernels/ll.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/kernels/simple.h"
#include "cuda/kernels/zero_copy.h"
#include "cuda/routes/route.h"
#include "cuda/same_gpu_threads.h"
#include "cuda/setup/kernel_choice.h"

namespace tutti::cuda {
namespace {

constexpr auto kSelfTestTime = 3s;

class PeerRoute final : public DeviceRoute {
 public:
  explicit PeerRoute(const SetupContext& setup)
      : forced_(setup.host_comm.settings().algorithm),
        over_pcie_(slowest_link(setup.peer_infos) > GpuLink::nvlink),
        same_gpu_threads_(setup) {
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
      if (use_ll && setup.host_comm.size() > kMaxLlRanks) continue;
      setup.barrier();
      setup.on_all_ranks([&] { run_self_test(setup, **self_test, use_ll); });
    }
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    same_gpu_threads_.await(call, same_gpu_threads_.queued());
    same_gpu_threads_.stagger();
    launch(call, plan, stream_op);
    same_gpu_threads_.count_one();
  }

  // Whatever changes between calls is in device memory, and not in the kernel's arguments.
  bool can_capture() const override { return true; }

  void suspend() override {
    for (const auto& memory : scratch_) memory->unmap();
  }
  void resume(const SetupContext& setup) override { setup.share_again(scratch_); }

 private:
  struct SelfTest {
    Status status;
    std::array<uint32_t, 1024> values;
  };

  void launch(const Call& call, const Plan& plan, const StreamOp& stream_op) const {
    const KernelChoice choice =
        choose_kernel(plan, plan.algorithm_or(forced_),
                      {peers_.blocks, peers_.simple_slot_bytes, over_pcie_}, thresholds);
    const bool is_zero_copy = choice.kernel == PeerKernel::zero_copy;
    plan.log_dispatch(call,
                      {name(RouteKind::peer), is_zero_copy ? kZeroCopyName : name(choice.algorithm),
                       choice.name, choice.blocks});
    const CollArgs args = make_coll_args(call, plan, stream_op);
    const bool two_shot = choice.algorithm == Algorithm::two_shot;
    switch (choice.kernel) {
      case PeerKernel::ll:
        return launch_ll(args, peers_, two_shot, choice.blocks, stream_op.stream);
      case PeerKernel::simple:
        return launch_simple(args, peers_, two_shot, choice.blocks, stream_op.stream);
      case PeerKernel::zero_copy:
        return launch_zero_copy(args, peers_, peer_ptrs_of(plan), choice.blocks, stream_op.stream);
    }
  }

  // Chooses the number of blocks and the size of their slots. Kernels wait for each other, so all
  // ranks' blocks must fit on their GPUs at once. Their slots must fit in the scratch memory.
  void lay_out(const SetupContext& setup) {
    const size_t ranks = setup.host_comm.size();
    const int ranks_per_gpu = max_ranks_per_gpu(setup.peer_infos);
    const Settings& settings = setup.host_comm.settings();
    unsigned blocks = max_blocks_for(setup.device, settings, 1.0 / ranks_per_gpu);
    if (ranks_per_gpu == 1 && settings.max_blocks == 0)
      blocks = std::min(blocks, thresholds.default_blocks);
    const size_t room = setup.scratch_bytes - sizeof(Control);
    const size_t ll_slots_bytes = 2 * ranks * Peers::kLlSlotBytes;
    blocks = std::min({blocks, kMaxBlocks, static_cast<unsigned>(room / 3 / ll_slots_bytes)});
    const std::vector<unsigned> limits = setup.gather_all(blocks);

    peers_.rank = setup.host_comm.rank();
    peers_.blocks = *std::min_element(limits.begin(), limits.end());
    peers_.on_one_gpu = ranks_per_gpu == setup.host_comm.size();
    // A block idles at each barrier. With fewer blocks, give each a larger chunk per step; the
    // total still fits in L2.
    const size_t step_multiple =
        std::max(1U, thresholds.full_gpu_blocks / (peers_.blocks * ranks_per_gpu));
    const size_t step = step_multiple * thresholds.block_step_bytes;
    peers_.prefetches = step_multiple > 2;
    const size_t slot_bytes = std::min(step, (room / peers_.blocks - ll_slots_bytes) / 2) / ranks;
    peers_.simple_slot_bytes = slot_bytes >= kMinBlockBytes
                                   ? slot_bytes / kMinBlockBytes * kMinBlockBytes
                                   : std::max<size_t>(slot_bytes / 128 * 128, 128);
    bytes_ =
        sizeof(Control) + peers_.blocks * (ll_slots_bytes + 2 * ranks * peers_.simple_slot_bytes);
  }

  // Some machines advertise peer access and then lose the writes. The self-test has a Status of its
  // own, so that its failure does not fail the communicator.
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
  bool over_pcie_;
  SameGpuThreads same_gpu_threads_;
  Peers peers_{};
  size_t bytes_ = 0;
  std::vector<std::shared_ptr<DeviceMemory>> scratch_;
};

}  // namespace

// A rank that is merely late fails the self-test too, so there is a second try.
std::unique_ptr<DeviceRoute> make_peer_route(const SetupContext& setup) try {
  return std::make_unique<PeerRoute>(setup);
} catch (const Unusable&) {
  return std::make_unique<PeerRoute>(setup);
}

}  // namespace tutti::cuda
