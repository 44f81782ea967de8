// The `nccl` route, which hands the call to the installed NCCL. NCCL does not check that the ranks
// agree, and keeps no deadline. So beside each call the progress thread runs a one-byte host
// allreduce, which compares the signatures, and the call is done when both are. A failure of the
// communicator aborts NCCL.

#include <tutti/cuda/allocator.h>

#include "core/threads.h"
#include "cuda/nccl/library.h"
#include "cuda/nccl/local_nccl.h"

namespace tutti::cuda {
namespace {

class NcclRoute final : public DeviceRoute, private HostRoute, private WatchedWait {
 public:
  explicit NcclRoute(const SetupContext& setup)
      : host_comm_(setup.host_comm),
        queue_(setup.queue),
        device_(setup.device),
        blocks_(max_blocks_for(device_, host_comm_.settings(), 2)),
        staged_(make_staged_route(setup)) {
    ncclUniqueId id{};
    setup.on_all_ranks([&] {
      counters_.emplace();
      if (host_comm_.rank() == 0) TUTTI_CHECK_NCCL(nccl().ncclGetUniqueId(&id));
    });
    id = setup.gather_all(id)[0];
    setup.on_all_ranks([&] {
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = 0;
      if (host_comm_.settings().max_blocks > 0) config.maxCTAs = host_comm_.settings().max_blocks;
      ncclComm_t comm = nullptr;
      const ncclResult_t status =
          nccl().ncclCommInitRankConfig(&comm, host_comm_.size(), id, host_comm_.rank(), &config);
      comm_.reset(comm);
      TUTTI_CHECK_WITH(NcclStatus{status}, "joining NCCL's communicator");
      wait_until_ready(setup.call);
    });
    registration_.emplace(*host_comm_.health(), static_cast<WatchedWait&>(*this));
  }

  ~NcclRoute() override {
    registration_.reset();
    if (aborter_.joinable()) aborter_.join();
    host_comm_.progress().drain();
    // Our kernels can end before NCCL's threads have sent their last bytes, which an abort would
    // drop.
    if (!comm_ || nccl().ncclCommFinalize(comm_.get()) != ncclInProgress) return;
    ncclResult_t state = ncclInProgress;
    for (const Deadline end = Clock::now() + kTimeToFinalize;
         state == ncclInProgress && Clock::now() < end;) {
      std::this_thread::sleep_for(1ms);
      nccl().ncclCommGetAsyncError(comm_.get(), &state);
    }
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    const std::optional<NcclReduction> how =
        plan.reduces() ? to_nccl(plan.reduction) : NcclReduction{ncclUint8, ncclSum};
    if (!how) return staged_->enqueue(call, plan, stream_op);
    plan.log_dispatch(call, {name(RouteKind::nccl)});
    host_comm_.progress().submit(*this, call,
                                 {{.ranks = plan.ranks, .bytes = 1}, &token_, &token_});

    ++queued_;
    StreamMemOps().write((*counters_)->entered, call.sequence).queue(stream_op.stream);
    std::unique_ptr<std::byte[], Deleter> copy;
    Plan ready = plan;
    if (plan.factor != 1 || (plan.is_alltoall() && plan.in == plan.out)) {
      const size_t bytes =
          plan.in_offset(plan.ranks - 1) + plan.length(host_comm_.rank(), plan.ranks - 1);
      if (plan.to != Role::all)
        copy = allocate_temporary<std::byte>(bytes, device_, stream_op.stream);
      std::byte* to = copy ? copy.get() : plan.out;
      queue_adjusted_copy(to, plan.in, bytes, {plan.reduction.type}, plan.factor, blocks_,
                          stream_op.stream);
      ready.in = to;
    }
    // NCCL launches from a thread of its own, where this handle would mean another stream.
    const DeviceStream given{device_, stream_op.stream};
    const DeviceStream used{device_, stream_op.stream == cudaStreamPerThread
                                         ? queue_.own_stream(device_).get()
                                         : stream_op.stream};
    const Reduction stage = plan.reduction.partial(plan.ranks);
    queue_.order(given, used);
    try {
      const std::lock_guard lock(mutex_);
      host_comm_.health()->check();
      const NcclReduction adapted = partial_sums_.adapt(*how, stage, comm_.get());
      nccl_group([&] {
        plan.reduces() ? queue_reduction(ready, adapted, used.stream)
                       : queue_copies(ready, used.stream);
      });
      wait_until_ready(call);
    } catch (...) {
      // NCCL's thread may yet launch, and the call must not count as done before that.
      host_comm_.health()->fail(current_error());
      abort_nccl();
      queue_.order(used, given);
      throw;
    }
    queue_.order(used, given);
    if (plan.reduces() && plan.is_target(host_comm_.rank())) {
      queue_adjusted_copy(plan.out, plan.out, plan.length(0, host_comm_.rank()),
                          plan.reduction.after(stage), 1, blocks_, stream_op.stream);
    }
    stream_op.signal_completion(
        StreamMemOps().write((*counters_)->entered, 0).wait((*counters_)->compared, queued_));
  }

 private:
  static constexpr milliseconds kTimeToFinalize = 5s;

  struct CallCounters {
    uint64_t entered;               // The call that the stream is in, or 0.
    alignas(64) uint64_t compared;  // How many calls the ranks have agreed on.
  };
  struct Abort {
    void operator()(ncclComm_t comm) const { nccl().ncclCommAbort(comm); }
  };

  // On the progress thread.
  void run(const Call& call, const Plan& plan) override {
    host_comm_.run(call, plan);
    write((*counters_)->compared, ++compared_);
  }

  void abort_nccl() {
    const std::lock_guard lock(mutex_);
    comm_.reset();
  }

  void queue_reduction(const Plan& plan, NcclReduction how, cudaStream_t stream) {
    const size_t count = plan.bytes / plan.unit;
    ncclComm_t comm = comm_.get();
    if (plan.to == Role::all)
      return TUTTI_CHECK_NCCL(
          nccl().ncclAllReduce(plan.in, plan.out, count, how.type, how.op, comm, stream));
    if (plan.to == Role::root)
      return TUTTI_CHECK_NCCL(
          nccl().ncclReduce(plan.in, plan.out, count, how.type, how.op, plan.root, comm, stream));
    if (plan.bounds == nullptr)
      return TUTTI_CHECK_NCCL(
          nccl().ncclReduceScatter(plan.in, plan.out, count, how.type, how.op, comm, stream));
    for (int owner = 0; owner < plan.ranks; ++owner) {
      const Range part = plan.part(owner);
      if (part.size > 0)
        TUTTI_CHECK_NCCL(nccl().ncclReduce(plan.in + part.begin, plan.out, part.size / plan.unit,
                                           how.type, how.op, owner, comm, stream));
    }
  }

  void queue_copies(const Plan& plan, cudaStream_t stream) {
    const int rank = host_comm_.rank();
    ncclComm_t comm = comm_.get();
    if (!plan.has_parts())
      return TUTTI_CHECK_NCCL(
          nccl().ncclBroadcast(plan.out, plan.out, plan.bytes, ncclUint8, plan.root, comm, stream));
    if (plan.to == Role::all && plan.bounds == nullptr)
      return TUTTI_CHECK_NCCL(
          nccl().ncclAllGather(plan.in, plan.out, plan.bytes, ncclUint8, comm, stream));
    for (int peer = 0; peer < plan.ranks; ++peer) {
      const size_t send_bytes =
          plan.is_source(rank) && plan.is_target(peer) ? plan.length(rank, peer) : 0;
      const size_t receive_bytes =
          plan.is_source(peer) && plan.is_target(rank) ? plan.length(peer, rank) : 0;
      if (peer == rank) {
        if (send_bytes > 0)
          queue_copy(plan.out + plan.out_offset(rank), plan.in + plan.in_offset(rank), send_bytes,
                     stream);
        continue;
      }
      if (send_bytes > 0)
        TUTTI_CHECK_NCCL(nccl().ncclSend(plan.in + plan.in_offset(peer), send_bytes, ncclUint8,
                                         peer, comm, stream));
      if (receive_bytes > 0)
        TUTTI_CHECK_NCCL(nccl().ncclRecv(plan.out + plan.out_offset(peer), receive_bytes, ncclUint8,
                                         peer, comm, stream));
    }
  }

  // NCCL connects on first use, in the background.
  void wait_until_ready(const Call& call) {
    Waiter waiter(*host_comm_.health(), call);
    ncclResult_t state = ncclInProgress;
    while (true) {
      TUTTI_CHECK_NCCL(nccl().ncclCommGetAsyncError(comm_.get(), &state));
      if (state != ncclInProgress) return TUTTI_CHECK_WITH(NcclStatus{state}, "in the background");
      std::this_thread::sleep_for(waiter.pause(-1));
    }
  }

  std::optional<Stall> stall() override {
    const uint64_t sequence = read((*counters_)->entered);
    return sequence != 0 ? std::optional(Stall{sequence}) : std::nullopt;
  }

  void unblock() override {
    write((*counters_)->compared, kReleased);
    if (!aborter_.joinable()) aborter_ = start_thread("tutti-abort", [this] { abort_nccl(); });
  }

  HostComm& host_comm_;
  DeviceQueue& queue_;
  int device_;
  unsigned blocks_;
  std::unique_ptr<DeviceRoute> staged_;
  std::byte token_{};
  uint64_t queued_ = 0;
  uint64_t compared_ = 0;
  PartialSums partial_sums_;
  std::optional<Pinned<CallCounters>> counters_;
  std::mutex mutex_;  // Keeps the abort out of a call.
  std::unique_ptr<ncclComm, Abort> comm_;
  std::thread aborter_;
  std::optional<WaitRegistration> registration_;
};

}  // namespace

bool can_load_nccl() {
  try {
    nccl();
    return true;
  } catch (const Error&) {
    return false;
  }
}

std::unique_ptr<DeviceRoute> make_nccl_route(const SetupContext& setup) {
  return std::make_unique<NcclRoute>(setup);
}

}  // namespace tutti::cuda
