// The `nccl` route, which hands calls and messages to the installed NCCL. NCCL does not check that
// the ranks agree, and keeps no deadline. So beside each call the progress thread runs a one-byte
// host allreduce, which compares the signatures, or compares the envelopes of the messages. The
// call is done when both are. In a graph, the ReplayProxy compares.

#include <deque>

#include <tutti/cuda/allocator.h>

#include "cuda/nccl/comm.h"
#include "cuda/nccl/envelopes.h"
#include "cuda/nccl/local_nccl.h"
#include "cuda/p2p/tags.h"

namespace tutti::cuda {
namespace {

class NcclRoute final : public DeviceRoute, private HostRoute, private WatchedWait {
 public:
  // A route for messages has a thread of its own, so that an open receive holds up no collective.
  NcclRoute(const SetupContext& setup, bool is_for_messages)
      : host_comm_(setup.host_comm),
        device_(setup.device),
        blocks_(max_blocks_for(device_, host_comm_.settings(), 2)),
        staged_(is_for_messages ? nullptr : make_staged_route(setup)),
        comm_(setup) {
    if (is_for_messages)
      own_progress_.emplace(host_comm_.health(), host_comm_.callback_thread());
    else
      comm_.run_self_test(setup);
    setup.on_all_ranks([&] { counters_.emplace(); });
    registration_.emplace(*host_comm_.health(), static_cast<WatchedWait&>(*this));
  }

  void close(bool /*has_graphs*/) override {
    progress().drain();
    comm_.close();
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    if (plan.reduces() && !to_nccl(plan.reduction)) return staged_->enqueue(call, plan, stream_op);
    plan.log_dispatch(call, {name(RouteKind::nccl)});
    enter(call, std::nullopt, stream_op);
    plan.reduces() ? queue_reduction(call, plan, stream_op.stream)
                   : queue_copies(call, plan, stream_op.stream);
    leave(stream_op);
  }

  void exchange(P2pEngine& host_p2p, const Call& call, const Exchange& exchange,
                const StreamOp& stream_op) override {
    if (host_p2p_ == nullptr) host_p2p_ = &host_p2p;
    std::vector<P2pOp> remote;
    std::copy_if(exchange.ops.begin(), exchange.ops.end(), std::back_inserter(remote),
                 [&](const P2pOp& op) { return op.peer != host_comm_.rank(); });
    enter(call, std::move(remote), stream_op);
    queue_messages(call, exchange, stream_op.stream);
    leave(stream_op);
  }

 private:
  // The messages whose envelopes the ranks compare. A collective has none, but a signature.
  using Comparison = std::optional<std::vector<P2pOp>>;

  // Ordinary calls are numbered from 1.
  struct CallCounters {
    uint64_t entered;                // The call that the stream is in, or 0.
    alignas(64) uint64_t compared;   // How many calls the ranks have agreed on.
    alignas(64) uint64_t has_left;   // In a replay: NCCL is done,
    alignas(64) uint64_t may_leave;  // and the ranks have compared the call.
  };

  Progress& progress() { return own_progress_ ? *own_progress_ : host_comm_.progress(); }

  static int only_peer_of(const Comparison& messages) {
    if (!messages || messages->empty()) return -1;
    const int peer = messages->front().peer;
    const auto is_with_it = [&](const P2pOp& op) { return op.peer == peer; };
    return std::all_of(messages->begin(), messages->end(), is_with_it) ? peer : -1;
  }

  void enter(const Call& call, Comparison messages, const StreamOp& stream_op) {
    if (stream_op.is_captured()) return add_replay_task(call, std::move(messages), stream_op);
    {
      const std::lock_guard lock(mutex_);
      ++queued_;
      stalls_[queued_ % stalls_.size()] = {call.sequence, queued_, only_peer_of(messages), false,
                                           call.is_message() ? call.timeout : 0ms};
      comparisons_.push_back(std::move(messages));
    }
    progress().submit(*this, call, {});
    StreamMemOps().write((*counters_)->entered, queued_).queue(stream_op.stream);
  }

  void leave(const StreamOp& stream_op) {
    CallCounters& counters = **counters_;
    StreamMemOps mem_ops;
    if (stream_op.is_captured())
      mem_ops.write(counters.has_left, 1).wait(counters.may_leave, 1);
    else
      mem_ops.write(counters.entered, 0).wait(counters.compared, queued_);
    stream_op.signal_completion(mem_ops);
  }

  static void compare_signatures(HostComm& comm, const Call& call) {
    std::byte token{};
    comm.run(call, {{.ranks = comm.size(), .bytes = 1}, &token, &token});
  }

  void compare_messages(const Call& call, std::span<const P2pOp> ops, bool is_replayed) const {
    compare_envelopes(*host_p2p_, call, ops, envelope_tag(!call.is_message(), is_replayed),
                      host_comm_.rank());
  }

  // On the progress thread.
  void run(const Call& call, const Plan& /*plan*/) override {
    std::unique_lock lock(mutex_);
    const Comparison messages = std::move(comparisons_.front());
    comparisons_.pop_front();
    lock.unlock();
    messages ? compare_messages(call, *messages, false) : compare_signatures(host_comm_, call);
    write((*counters_)->compared, ++compared_);
  }

  // The task also waits for NCCL, so that the monitor sees that wait.
  void add_replay_task(const Call& call, Comparison messages, const StreamOp& stream_op) {
    CallCounters& counters = **counters_;
    const auto task = [this, call, &counters, messages = std::move(messages)](ReplayProxy& proxy) {
      proxy.attempt([&] {
        messages ? compare_messages(call, *messages, true)
                 : compare_signatures(proxy.comm(call), call);
        write(counters.may_leave, 1);
        poll_until(*host_comm_.health(), call, only_peer_of(messages),
                   [&] { return read(counters.has_left) != 0; });
      });
      write(counters.may_leave, 1);
    };
    stream_op.add_replay_task(task, {&counters.has_left, &counters.may_leave});
  }

  void queue_reduction(const Call& call, Plan plan, cudaStream_t stream) {
    const Reduction stage = plan.reduction.partial(plan.ranks);
    const size_t in_bytes =
        plan.in_offset(plan.ranks - 1) + plan.length(host_comm_.rank(), plan.ranks - 1);
    // A rank scales its input into the output, or else into a copy. If that would be too large,
    // NCCL scales a sum, and any other reduction goes in chunks. All ranks must do alike, scaled or
    // not.
    const bool nccl_scales =
        plan.to != Role::all && in_bytes > thresholds.nccl_copy_bytes && is_float(stage.type);
    if (nccl_scales && stage.op != Op::sum) return queue_reduction_in_chunks(call, plan, stream);
    std::unique_ptr<std::byte[], Deleter> copy;
    if (plan.factor != 1 && !nccl_scales) {
      if (plan.to != Role::all) copy = allocate_temporary<std::byte>(in_bytes, device_, stream);
      std::byte* scaled = copy ? copy.get() : plan.out;
      queue_adjusted_copy(scaled, plan.in, in_bytes, {stage.type}, plan.factor, blocks_, stream);
      plan.in = scaled;
    }
    comm_.submit(call, stream, [&](ncclComm_t comm, cudaStream_t used) {
      NcclReduction how = to_nccl(stage).value_or(NcclReduction{});
      if (nccl_scales)
        how.op = comm_.make_scaled_sum(stage.type, plan.factor / stage.divisor);
      else
        how = partial_sums_.adapt(how, stage, comm);
      call_reduction(plan, how, comm, used);
    });
    if (!plan.is_target(host_comm_.rank())) return;
    queue_adjusted_copy(plan.out, plan.out, plan.length(0, host_comm_.rank()),
                        plan.reduction.after(stage), 1, blocks_, stream);
  }

  void queue_reduction_in_chunks(const Call& call, const Plan& plan, cudaStream_t stream) {
    for (int part = 0; part < plan.in_parts(); ++part) {
      const int root = plan.has_parts() ? part : plan.root;
      const size_t bytes = plan.length(0, root);
      for (size_t at = 0; at < bytes; at += thresholds.nccl_copy_bytes) {
        const CollShape chunk{Role::all, Role::root,
                              plan.unit, plan.ranks,
                              root,      Range::clip(bytes, at, thresholds.nccl_copy_bytes)};
        queue_reduction(call,
                        plan.step_on(chunk, plan.in + plan.in_offset(root) + at,
                                     root == host_comm_.rank() ? plan.out + at : nullptr),
                        stream);
      }
    }
  }

  static void call_reduction(const Plan& plan, NcclReduction how, ncclComm_t comm,
                             cudaStream_t stream) {
    const size_t count = plan.bytes / plan.unit;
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

  void queue_copies(const Call& call, const Plan& plan, cudaStream_t stream) {
    if (plan.to == Role::all && plan.bounds == nullptr) {
      return comm_.submit(call, stream, [&](ncclComm_t comm, cudaStream_t used) {
        TUTTI_CHECK_NCCL(plan.has_parts() ? nccl().ncclAllGather(plan.in, plan.out, plan.bytes,
                                                                 ncclUint8, comm, used)
                                          : nccl().ncclBroadcast(plan.out, plan.out, plan.bytes,
                                                                 ncclUint8, plan.root, comm, used));
      });
    }
    const int rank = host_comm_.rank();
    if (plan.is_source(rank) && plan.is_target(rank))
      queue_copy(plan.out + plan.out_offset(rank), plan.in + plan.in_offset(rank),
                 plan.length(rank, rank), stream);
    std::vector<P2pOp> ops;
    for (int peer = 0; peer < plan.ranks; ++peer) {
      if (plan.is_source(rank) && plan.is_target(peer))
        ops.push_back({true, const_cast<std::byte*>(plan.in) + plan.in_offset(peer),
                       plan.length(rank, peer), DataType::u8, peer, 0});
      if (plan.is_source(peer) && plan.is_target(rank))
        ops.push_back({false, plan.out + plan.out_offset(peer), plan.length(peer, rank),
                       DataType::u8, peer, 0});
    }
    queue_messages(
        call, {ops, plan.is_alltoall() ? ExchangeKind::alltoallv : ExchangeKind::messages}, stream);
  }

  // Leaves out a rank's messages to itself. An alltoall in place sends from a copy. To bound that,
  // every alltoall goes in chunks: a rank cannot know which others are in place.
  void queue_messages(const Call& call, const Exchange& exchange, cudaStream_t stream) {
    const bool is_alltoall = exchange.kind == ExchangeKind::alltoallv;
    size_t longest = 0;
    for (const P2pOp& op : exchange.ops)
      longest = std::max(longest, op.peer == host_comm_.rank() ? 0 : op.bytes);
    const size_t chunk_bytes =
        is_alltoall ? std::min(longest, thresholds.nccl_copy_bytes /
                                            std::min(host_comm_.size(), thresholds.nccl_copy_parts))
                    : longest;
    std::unique_ptr<std::byte[], Deleter> copy;
    if (is_alltoall && is_in_place(exchange.ops))
      copy = allocate_temporary<std::byte>(chunk_bytes * host_comm_.size(), device_, stream);

    for (size_t at = 0; at < longest; at += chunk_bytes) {
      chunks_.clear();
      for (P2pOp op : exchange.ops) {
        if (op.peer == host_comm_.rank() || op.bytes <= at) continue;
        op.data += at;
        op.bytes = Range::clip(op.bytes, at, chunk_bytes);
        if (copy && op.sending) {
          queue_copy(&copy[op.peer * chunk_bytes], op.data, op.bytes, stream);
          op.data = &copy[op.peer * chunk_bytes];
        }
        chunks_.push_back(op);
      }
      comm_.submit(call, stream, [&](ncclComm_t comm, cudaStream_t used) {
        for (const P2pOp& op : chunks_) {
          TUTTI_CHECK_NCCL(
              op.sending ? nccl().ncclSend(op.data, op.bytes, ncclUint8, op.peer, comm, used)
                         : nccl().ncclRecv(op.data, op.bytes, ncclUint8, op.peer, comm, used));
        }
      });
    }
  }

  // Whether an alltoall receives from some other rank into what it sends to that rank.
  bool is_in_place(std::span<const P2pOp> ops) const {
    std::vector<const std::byte*> seen(host_comm_.size());
    return std::any_of(ops.begin(), ops.end(), [&](const P2pOp& op) {
      return op.peer != host_comm_.rank() && op.bytes > 0 &&
             std::exchange(seen[op.peer], op.data) == op.data;
    });
  }

  std::optional<Stall> stall() override {
    const uint64_t entered = read((*counters_)->entered);
    const std::lock_guard lock(mutex_);
    return entered != 0 ? std::optional(stalls_[entered % stalls_.size()]) : std::nullopt;
  }

  void unblock() override { write((*counters_)->compared, kReleased); }

  HostComm& host_comm_;
  int device_;
  unsigned blocks_;
  std::unique_ptr<DeviceRoute> staged_;
  NcclComm comm_;
  PartialSums partial_sums_;
  std::vector<P2pOp> chunks_;
  P2pEngine* host_p2p_ = nullptr;
  uint64_t queued_ = 0;
  uint64_t compared_ = 0;
  std::optional<Pinned<CallCounters>> counters_;
  std::mutex mutex_;                    // Guards the next two.
  std::deque<Comparison> comparisons_;  // Those that are yet to be made.
  // What to report of each call that may be queued. The steps of a batch may be more, and then get
  // a later call's entry.
  std::vector<Stall> stalls_ = std::vector<Stall>(4 * Progress::kMaxQueued);
  std::optional<Progress> own_progress_;
  std::optional<WaitRegistration> registration_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_nccl_route(const SetupContext& setup) {
  return std::make_unique<NcclRoute>(setup, false);
}

std::unique_ptr<DeviceRoute> make_nccl_message_route(const SetupContext& setup) {
  return std::make_unique<NcclRoute>(setup, true);
}

}  // namespace tutti::cuda
