// The `shared-gpu` route, for several processes on one GPU. The GPU runs one process at a time, in
// time slices, so a kernel that waited for another process's would hold the GPU in vain. Streams
// wait instead, on words in pinned memory, which needs no time slice. In each step:
//
//   1. every stream writes `arrived`, after a descriptor of its buffers if they need one;
//   2. the leader, rank 0, waits for all arrivals and launches one kernel for all ranks' data;
//   3. that kernel writes `done`, for which the followers' streams wait.
//
// No value depends on an earlier step, so a graph can replay them.

#include <bit>

#include <tutti/cuda/grid.h>

#include "core/thresholds.h"
#include "cuda/kernels/shared_gpu.h"
#include "cuda/p2p/outboxes.h"
#include "cuda/routes/route.h"

namespace tutti::cuda {
namespace {

class SharedGpuRoute final : public DeviceRoute, private WatchedWait {
 public:
  explicit SharedGpuRoute(const SetupContext& setup)
      : host_comm_(setup.host_comm),
        rank_(setup.host_comm.rank()),
        ranks_(setup.host_comm.size()),
        capacity_(setup.scratch_bytes - kStateBytes),
        bounce_bytes_(
            std::min(thresholds.bounce_bytes_per_rank * ranks_, thresholds.max_bounce_bytes)),
        blocks_(max_blocks_for(setup.device, setup.host_comm.settings(), 2)) {
    Mapping pages = setup.share_segment(sizeof(SharedGpuControl) + (ranks_ - 1) * bounce_bytes_);
    std::shared_ptr<DeviceMemory> own;
    setup.on_all_ranks([&] {
      host_control_.emplace(std::move(pages));
      own = std::make_shared<DeviceMemory>(setup.device, capacity_ + kStateBytes);
      if (rank_ != 0) return;
      load_shared_gpu_kernel();
      setup.clear(own->data(), kStateBytes);
    });
    scratch_ = setup.share(own);
    std::vector<std::byte*> buffers;
    while (std::ssize(buffers) < ranks_) buffers.push_back(scratch(std::ssize(buffers), false));
    outboxes_.emplace(setup, buffers, capacity_);
    setup.queue.context().note_time_sliced(setup.device);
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
    const bool use_bounce_buffers = plan.bytes <= CollShape::chunk_bytes_for(bounce_bytes_, parts);
    const size_t chunk_bytes =
        zero_copy
            ? plan.bytes
            : CollShape::chunk_bytes_for(use_bounce_buffers ? bounce_bytes_ : capacity_, parts);
    const size_t out_offset = plan.has_parts() ? plan.in_parts() * chunk_bytes : 0;
    plan.log_dispatch(call,
                      {name(RouteKind::shared_gpu), algorithm_name(zero_copy, use_bounce_buffers),
                       "shared_gpu", blocks_for(plan.bytes, kMinBlockBytes, blocks_)});
    outboxes_->await_readers(stream_op);
    for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
      const StreamOp step_op =
          at + chunk_bytes < plan.bytes ? stream_op.without_completion() : stream_op;
      if (rank_ == 0) {
        queue_leader_step(
            call, plan, step_op, {host_control_->get(), state(), at, zero_copy ? 0 : chunk_bytes},
            zero_copy ? peer_ptrs_of(plan) : scratch_ptrs(use_bounce_buffers, out_offset));
      } else if (zero_copy) {
        queue_follower_step(call, plan, step_op);
      } else {
        queue_through_scratch(call, plan, plan.chunk(at, chunk_bytes),
                              scratch(rank_, use_bounce_buffers), out_offset, step_op);
      }
    }
  }

  void exchange(P2pEngine& /*host_p2p*/, const Call& call, const Exchange& exchange,
                const StreamOp& stream_op) override {
    outboxes_->alltoallv(call, exchange.ops, stream_op);
  }

  void close(bool has_graphs) override {
    if (!has_graphs) return;
    write((*host_control_)->failed, 1);
    release_stream();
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

  // The start of rank 0's scratch memory holds this.
  static constexpr size_t kStateBytes = 4 * kKiB;
  static_assert(sizeof(SharedGpuState) <= kStateBytes);
  SharedGpuState* state() const { return reinterpret_cast<SharedGpuState*>(scratch_[0]->data()); }

  SharedGpuControl::Rank& words_of(int rank) const { return (*host_control_)->ranks[rank]; }
  std::byte* scratch(int rank, bool use_bounce_buffers) const {
    return use_bounce_buffers
               ? reinterpret_cast<std::byte*>(host_control_->get() + 1) + (rank - 1) * bounce_bytes_
               : scratch_[rank]->data() + kStateBytes;
  }

  PeerPtrs scratch_ptrs(bool use_bounce_buffers, size_t out_offset) const {
    PeerPtrs ptrs{};
    for (int rank = 1; rank < ranks_; ++rank) {
      ptrs.in[rank] = scratch(rank, use_bounce_buffers);
      ptrs.out[rank] = ptrs.in[rank] + out_offset;
    }
    return ptrs;
  }

  static uint64_t arrival(const Call& call, bool has_descriptor) {
    return std::bit_cast<uint64_t>(
        SharedGpuControl::Arrival{1, has_descriptor, call.signature, call.sequence, 0});
  }

  void queue_leader_step(const Call& call, const Plan& plan, const StreamOp& stream_op,
                         const SharedGpuStep& gpu_step, const PeerPtrs& peer_ptrs) {
    StreamMemOps mem_ops;
    mem_ops.write(words_of(0).arrived, arrival(call, false));
    for (int rank = 1; rank < ranks_; ++rank) mem_ops.wait(words_of(rank).arrived, 1);
    mem_ops.queue(stream_op.stream);
    launch_shared_gpu(make_coll_args(call, plan, stream_op), gpu_step, peer_ptrs,
                      blocks_for(plan.bytes, kMinBlockBytes, blocks_), stream_op.stream);
  }

  // Each write takes the stream a microsecond or so, which is why most calls have no descriptor.
  void queue_follower_step(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    SharedGpuControl::Rank& words = words_of(rank_);
    const uint64_t in = plan.is_zero_copy() ? plan.in - plan.whole.in_region->data : 0;
    const uint64_t out = plan.is_zero_copy() ? plan.out - plan.whole.out_region->data : 0;
    const bool has_descriptor = in != 0 || out != 0 || plan.factor != 1;
    StreamMemOps mem_ops;
    if (has_descriptor) {
      mem_ops.write(words.in, in)
          .write(words.out, out)
          .write(words.factor, std::bit_cast<uint64_t>(plan.factor));
    }
    stream_op.signal_completion(
        mem_ops.write(words.arrived, arrival(call, has_descriptor)).take(words.done));
  }

  void queue_through_scratch(const Call& call, const Plan& plan, const CollShape& chunk,
                             std::byte* own_scratch, size_t out_offset, const StreamOp& stream_op) {
    plan.for_each_input(rank_, chunk, [&](size_t offset, size_t packed, size_t size, int) {
      queue_copy(own_scratch + packed, plan.in + offset, size, stream_op.stream);
    });
    queue_follower_step(call, plan, stream_op.without_completion());
    if (!plan.is_broadcast() || rank_ != plan.root) {
      plan.for_each_output(rank_, chunk, [&](size_t offset, size_t packed, size_t size, int) {
        queue_copy_by_engine(plan.out + offset, own_scratch + out_offset + packed, size,
                             stream_op.stream);
      });
    }
    stream_op.signal_completion();
  }

  std::optional<Stall> stall() override {
    const auto own = std::bit_cast<SharedGpuControl::Arrival>(read(words_of(rank_).arrived));
    const uint64_t steps = read((*host_control_)->steps);
    if (own.is_here == 0) {
      const uint64_t ending = read((*host_control_)->ending);
      if (ending == 0 || rank_ == 0) return std::nullopt;
      return Stall{ending, steps, host_comm_.comm_rank(0)};
    }
    int late = ranks_ - 1;
    while (late > 0 && read(words_of(late).arrived) != 0) --late;
    if (late == rank_) return std::nullopt;  // All are here, and the kernel is at work.
    const uint64_t latest = host_comm_.health()->recorder().latest();
    const uint64_t age = (latest - own.sequence) % (1 << SharedGpuControl::Arrival::kSequenceBits);
    return Stall{latest - age, steps, host_comm_.comm_rank(late)};
  }

  void warn_peers() override {
    write((*host_control_)->failed, 1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  // A kernel that had started may be at work on this rank's buffers, unless rank 0 has died in it.
  // So wait for it, but only as long as the largest call could take.
  void unblock() override {
    if (read((*host_control_)->running) == 0 ||
        since_failure_.elapsed() >= 300ms + 1ns * largest_.load())
      release_stream();
  }

  void release_stream() {
    release(words_of(rank_).done);
    for (int rank = 1; rank < ranks_ && rank_ == 0; ++rank) {
      uint64_t absent = 0;
      std::atomic_ref(words_of(rank).arrived).compare_exchange_strong(absent, kReleased);
    }
  }

  const HostComm& host_comm_;
  int rank_;
  int ranks_;
  size_t capacity_;
  size_t bounce_bytes_;
  unsigned blocks_;
  std::atomic<size_t> largest_{0};  // Of the calls on registered memory.
  RunningClock since_failure_;
  std::optional<Pinned<SharedGpuControl>> host_control_;
  std::vector<std::shared_ptr<DeviceMemory>> scratch_;
  std::optional<Outboxes> outboxes_;
  std::optional<WaitRegistration> registration_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_shared_gpu_route(const SetupContext& setup) {
  return std::make_unique<SharedGpuRoute>(setup);
}

}  // namespace tutti::cuda
