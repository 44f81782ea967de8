// The `shared-gpu` route, for several processes on one GPU. The GPU runs one process at a time, in
// time slices, so a kernel that waited for another process's would hold the GPU in vain. Streams
// wait instead, on words in pinned memory, which needs no time slice. In each step:
//
//   1. every host writes a descriptor of its buffers, and its stream then writes `arrived`;
//   2. the leader, rank 0, waits for all arrivals and launches one kernel for all ranks' data;
//   3. that kernel writes `done`, for which the followers' streams wait.

#include <tutti/cuda/grid.h>

#include "core/thresholds.h"
#include "cuda/kernels/shared_gpu.h"
#include "cuda/routes/route.h"

namespace tutti::cuda {
namespace {

class SharedGpuRoute final : public DeviceRoute, private WatchedWait {
 public:
  explicit SharedGpuRoute(const SetupContext& setup)
      : host_comm_(setup.host_comm),
        rank_(setup.host_comm.rank()),
        ranks_(setup.host_comm.size()),
        capacity_(setup.scratch_bytes),
        bounce_bytes_(
            std::min(thresholds.bounce_bytes_per_rank * ranks_, thresholds.max_bounce_bytes)),
        blocks_(max_blocks_for(setup.device, setup.host_comm.settings(), 2)) {
    Mapping pages = setup.share_segment(sizeof(SharedGpuControl) + (ranks_ - 1) * bounce_bytes_);
    std::shared_ptr<DeviceMemory> own;
    setup.on_all_ranks([&] {
      host_control_.emplace(std::move(pages));
      own = std::make_shared<DeviceMemory>(setup.device, rank_ == 0 ? sizeof(Control) : capacity_);
      if (rank_ != 0) return;
      load_shared_gpu_kernel();
      const Stream& stream = setup.queue.own_stream(setup.device);
      TUTTI_CHECK(cudaMemsetAsync(own->data(), 0, sizeof(Control), stream.get()));
      stream.synchronize();
    });
    scratch_ = setup.share(own);
    setup.queue.note_time_sliced(setup.device);
    registration_.emplace(*setup.host_comm.health(), static_cast<WatchedWait&>(*this));
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    const bool zero_copy = plan.is_zero_copy();
    if (zero_copy && plan.whole_bytes() > largest_) largest_ = plan.whole_bytes();
    // The leader cannot map a follower's ordinary memory, so that is copied to scratch memory and
    // back. With parts, the output lies there behind the input. A device-to-device copy needs this
    // process's time slice, so for small calls a pinned bounce buffer is faster, since it needs
    // none.
    const size_t parts = plan.has_parts() ? plan.in_parts() + plan.out_parts() : 1;
    const bool use_bounce_buffers = plan.bytes > thresholds.min_bounce_bytes &&
                                    plan.bytes <= CollShape::chunk_bytes_for(bounce_bytes_, parts);
    const size_t chunk_bytes =
        zero_copy
            ? plan.bytes
            : CollShape::chunk_bytes_for(use_bounce_buffers ? bounce_bytes_ : capacity_, parts);
    const size_t out_offset = plan.has_parts() ? plan.in_parts() * chunk_bytes : 0;
    plan.log_dispatch(call,
                      {name(RouteKind::shared_gpu), algorithm_name(zero_copy, use_bounce_buffers),
                       "shared_gpu", blocks_for(plan.bytes, kMinBlockBytes, blocks_)});
    for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
      const StreamOp step_op =
          at + chunk_bytes < plan.bytes ? stream_op.without_completion() : stream_op;
      const uint64_t step = ++steps_;
      publish_descriptor(
          call, zero_copy
                    ? SyncFlag{call.signature, plan.in - plan.whole.in_region->data,
                               plan.out - plan.whole.out_region->data, plan.factor}
                    : SyncFlag{call.signature, 0, static_cast<int64_t>(out_offset), plan.factor});
      if (rank_ == 0)
        queue_leader_step(call, plan, step_op,
                          {host_control_->get(), control(), step, at, zero_copy ? 0 : chunk_bytes},
                          use_bounce_buffers);
      else if (zero_copy)
        queue_follower_step(step_op, step);
      else
        queue_through_scratch(plan, plan.chunk(at, chunk_bytes), scratch(rank_, use_bounce_buffers),
                              out_offset, step_op, step);
    }
  }

  void suspend() override {
    for (const auto& memory : scratch_) memory->unmap();
  }
  void resume(const SetupContext& setup) override { setup.share_again(scratch_); }

 private:
  static const char* algorithm_name(bool zero_copy, bool use_bounce_buffers) {
    if (zero_copy) return kZeroCopyName;
    return use_bounce_buffers ? "bounce" : "copies";
  }

  // Rank 0 works on its own buffers, so its scratch holds just this.
  Control* control() const { return reinterpret_cast<Control*>(scratch_[0]->data()); }
  std::byte* scratch(int rank, bool use_bounce_buffers) const {
    return use_bounce_buffers
               ? reinterpret_cast<std::byte*>(host_control_->get() + 1) + (rank - 1) * bounce_bytes_
               : scratch_[rank]->data();
  }

  void publish_descriptor(const Call& call, const SyncFlag& descriptor) {
    for (Backoff backoff(true);
         read((*host_control_)->done[rank_].value) + SharedGpuControl::kDescriptors < steps_;) {
      std::this_thread::sleep_for(backoff.next());  // Until the entry's last descriptor is read.
    }
    (*host_control_)->descriptors[steps_ % SharedGpuControl::kDescriptors][rank_] = descriptor;
    write(sequences_[steps_ % SharedGpuControl::kDescriptors], call.sequence);
  }

  void queue_leader_step(const Call& call, const Plan& plan, const StreamOp& stream_op,
                         const SharedGpuStep& gpu_step, bool use_bounce_buffers) {
    static_assert(kMaxRanksPerGpu <= StreamMemOps::kCapacity,
                  "one write, and a wait for each follower");
    StreamMemOps mem_ops;
    mem_ops.write((*host_control_)->arrived[0].value, gpu_step.step);
    for (int rank = 1; rank < ranks_; ++rank)
      mem_ops.wait((*host_control_)->arrived[rank].value, gpu_step.step);
    mem_ops.queue(stream_op.stream);
    PeerPtrs scratch_ptrs{};
    for (int rank = 1; rank < ranks_; ++rank)
      scratch_ptrs.in[rank] = scratch_ptrs.out[rank] = scratch(rank, use_bounce_buffers);
    launch_shared_gpu(make_coll_args(call, plan, stream_op), gpu_step,
                      gpu_step.chunk_bytes == 0 ? peer_ptrs_of(plan) : scratch_ptrs,
                      blocks_for(plan.bytes, kMinBlockBytes, blocks_), stream_op.stream);
  }

  void queue_follower_step(const StreamOp& stream_op, uint64_t step) {
    StreamMemOps mem_ops;
    mem_ops.write((*host_control_)->arrived[rank_].value, step)
        .wait((*host_control_)->done[rank_].value, step);
    if (stream_op.completion_id != 0)
      mem_ops.write(stream_op.status->done, stream_op.completion_id);
    mem_ops.queue(stream_op.stream);
  }

  void queue_through_scratch(const Plan& plan, const CollShape& chunk, std::byte* own_scratch,
                             size_t out_offset, const StreamOp& stream_op, uint64_t step) {
    plan.for_each_input(rank_, chunk, [&](size_t offset, size_t packed, size_t size, int) {
      queue_copy(own_scratch + packed, plan.in + offset, size, stream_op.stream);
    });
    queue_follower_step(stream_op.without_completion(), step);
    if (!plan.is_broadcast() || rank_ != plan.root) {
      plan.for_each_output(rank_, chunk, [&](size_t offset, size_t packed, size_t size, int) {
        queue_copy(plan.out + offset, own_scratch + out_offset + packed, size, stream_op.stream);
      });
    }
    stream_op.signal_completion();
  }

  std::optional<Stall> stall() override {
    const SharedGpuControl& host_control = **host_control_;
    const uint64_t step = read(host_control.arrived[rank_].value);
    if (read(host_control.done[rank_].value) >= step) return std::nullopt;
    int late = ranks_ - 1;
    while (late > 0 && read(host_control.arrived[late].value) >= step) --late;
    if (late == rank_) return std::nullopt;  // All are here, and the kernel is at work.
    return Stall{read(sequences_[step % SharedGpuControl::kDescriptors]), step,
                 host_comm_.comm_rank(late)};
  }

  void warn_peers() override {
    write((*host_control_)->failed.value, 1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  void unblock() override {
    SharedGpuControl& host_control = **host_control_;
    // A kernel that had started may be at work on this rank's buffers, unless rank 0 has died in
    // it. So wait for it, but only as long as the largest call could take.
    const bool is_kernel_running =
        read(host_control.running.value) > read(host_control.done[rank_].value);
    if (is_kernel_running && since_failure_.elapsed() < 300ms + 1ns * largest_.load()) return;
    write(host_control.done[rank_].value, kReleased);
    for (int rank = 1; rank < ranks_ && rank_ == 0; ++rank)
      write(host_control.arrived[rank].value, kReleased);
  }

  // A rank that has failed overwrites its scratch, which the kernel may yet have read.
  std::optional<Error> pending_error() override {
    if (read((*host_control_)->failed.value) == 0) return std::nullopt;
    return Error(ErrorCode::peer_lost, "another rank on this GPU gave up");
  }

  const HostComm& host_comm_;
  int rank_;
  int ranks_;
  size_t capacity_;
  size_t bounce_bytes_;
  unsigned blocks_;
  uint64_t steps_ = 0;
  std::atomic<size_t> largest_{0};  // Of the calls on registered memory.
  RunningClock since_failure_;
  // The call of each queued step.
  std::array<uint64_t, SharedGpuControl::kDescriptors> sequences_{};
  std::optional<Pinned<SharedGpuControl>> host_control_;
  std::vector<std::shared_ptr<DeviceMemory>> scratch_;
  std::optional<WaitRegistration> registration_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_shared_gpu_route(const SetupContext& setup) {
  return std::make_unique<SharedGpuRoute>(setup);
}

}  // namespace tutti::cuda
