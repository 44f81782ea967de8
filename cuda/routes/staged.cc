// The `staged` route, for any layout: the data passes through pinned host memory in chunks, and a
// host route runs the collective on each.
//
// The caller's stream copies chunks out and back, and the progress thread works on those in
// between, so copies, network and reduction overlap. That thread makes no CUDA call: one could wait
// for the very stream that waits for the thread. Where the GPU is the faster at the additions, the
// host only carries the inputs, and a kernel reduces each chunk.
//
// In a graph, the ReplayProxy takes the progress thread's place.

#include <algorithm>

#include <tutti/cuda/grid.h>

#include "collective/poll.h"
#include "core/test_hooks.h"
#include "cuda/kernels/local.h"
#include "cuda/routes/route.h"
#include "cuda/same_gpu_threads.h"
#include "transport/topology/topology.h"

namespace tutti::cuda {
namespace {

class StagedRoute final : public DeviceRoute, private HostRoute, private WatchedWait {
 public:
  explicit StagedRoute(const SetupContext& setup)
      : host_comm_(setup.host_comm),
        capacity_(std::max(thresholds.staged_bytes, Plan::kCompressedCut * host_comm_.size())),
        blocks_(max_blocks_for(setup.device, setup.host_comm.settings(), 1.0 / 8)),
        time_sliced_(processes_share_a_gpu(setup.peer_infos)),
        by_nic_(std::any_of(setup.peer_infos.begin(), setup.peer_infos.end(),
                            [](const GpuPeerInfo& info) { return info.several_nic_gpus; })),
        same_gpu_threads_(setup, test_hooks.gpus_share_queues) {
    setup.on_all_ranks([&] {
      Mapping pages(kSlots * capacity_);
      Topology::of_this_host().place_near(pci_bus_id(setup.device), pages.data(), pages.size());
      chunks_.emplace(std::move(pages));
      counters_.emplace();
    });
    registration_.emplace(*host_comm_.health(), static_cast<WatchedWait&>(*this));
  }

  // With several NICs, `plan.whole.buffers` may name a copy of the input for each.
  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) override {
    const Plan host_plan =
        !plan.is_compressed() && reduces_on_gpu(plan, host_comm_.hosts().count(), time_sliced_,
                                                host_comm_.settings())
            ? as_alltoall(plan)
            : plan;
    if (host_plan.omits_own)
      plan.log_dispatch(call, {name(RouteKind::staged), "", "local_reduce", blocks_});
    else
      plan.log_dispatch(call, {name(RouteKind::staged)});
    // First, since CUDA calls block once the stream is full, and only this task can drain it.
    if (stream_op.is_captured())
      add_replay_task(call, host_plan, stream_op);
    else
      host_comm_.progress().submit(*this, call, host_plan);
    const Chunking chunking = chunking_of(host_plan);
    const uint64_t earlier = stream_op.is_captured() ? 0 : queued_;
    for (size_t next = 0; next < chunking.count + kSlots; ++next) {
      if (next >= kSlots)
        copy_in(call, plan, chunk_of(chunking, next - kSlots, earlier), stream_op);
      if (next < chunking.count) copy_out(plan, chunk_of(chunking, next, earlier), stream_op);
    }
    if (!stream_op.is_captured()) queued_ += chunking.count;
    stream_op.signal_completion();
  }

 private:
  static constexpr size_t kSlots = 4;

  // Chunks are counted from 1: over all ordinary calls, or within one replay.
  struct ChunkCounters {
    alignas(64) uint64_t filled;   // From the stream. Publishes that chunk's input.
    alignas(64) uint64_t reduced;  // From the thread. Publishes its output.
  };

  struct CounterPair {
    ChunkCounters ordinary;
    ChunkCounters replayed;
  };

  struct Chunking {
    const Plan& host_plan;  // What the host does.
    size_t chunk_bytes;
    size_t count;
  };

  struct Chunk {
    uint64_t number;
    int stripe;
    Plan plan;  // The host's, on pinned memory.

    std::byte* in() const { return const_cast<std::byte*>(plan.in); }
    bool is_reduced_on_gpu() const { return plan.omits_own; }
  };

  ChunkCounters& counters_of(const StreamOp& stream_op) const {
    return stream_op.is_captured() ? (*counters_)->replayed : (*counters_)->ordinary;
  }

  int index_in(const Plan& plan) const { return plan.team.index_or(host_comm_.rank()); }

  // For a reduce-scatter that the GPU reduces, the host only hands each rank the others' inputs for
  // its part. Those are no more bytes than a ring's partial sums.
  static Plan as_alltoall(Plan plan) {
    plan.from = Role::owner;
    plan.factor = 1;
    plan.omits_own = true;
    return plan;
  }

  // Into several chunks if the call is large enough, so that they overlap.
  Chunking chunking_of(const Plan& host_plan) const {
    size_t parts = host_plan.has_parts() ? host_plan.ranks : 1;
    if (host_plan.is_alltoall()) parts *= 2;  // A chunk holds both its input and its output.
    const size_t chunk_bytes = host_plan.cut_within(
        CollShape::chunk_bytes_for(std::clamp(host_plan.bytes * parts / thresholds.staged_chunks,
                                              thresholds.min_staged_bytes, capacity_),
                                   parts));
    return {host_plan, chunk_bytes, divide_up(host_plan.bytes, chunk_bytes)};
  }

  // The host works in place, except in an alltoall.
  Chunk chunk_of(const Chunking& chunking, size_t index, uint64_t earlier) const {
    const uint64_t number = earlier + index + 1;
    const CollShape shape =
        chunking.host_plan.chunk(index * chunking.chunk_bytes, chunking.chunk_bytes);
    std::byte* data = chunks_->get() + number % kSlots * capacity_;
    const int own = index_in(chunking.host_plan);
    Chunk chunk{number, static_cast<int>(index % host_comm_.stripes()),
                chunking.host_plan.is_alltoall()
                    ? chunking.host_plan.step_on(shape, data, data + shape.ranks * shape.stride)
                    : chunking.host_plan.step_on(shape, data + shape.out_offset(own),
                                                 data + shape.in_offset(own))};
    if (by_nic_) chunk.plan.stripe = chunk.stripe;
    return chunk;
  }

  void copy_out(const Plan& plan, const Chunk& chunk, const StreamOp& stream_op) {
    cudaStream_t stream = stream_op.stream;
    const std::byte* in = plan.whole.buffers.empty()
                              ? plan.in
                              : plan.whole.buffers[chunk.stripe % plan.whole.buffers.size()].data;
    const int own = index_in(plan);
    plan.for_each_input(own, chunk.plan, [&](size_t offset, size_t packed, size_t size, int part) {
      if (!chunk.is_reduced_on_gpu())
        return queue_copy(chunk.in() + packed, in + offset, size, stream);
      if (part == own && plan.factor == 1) return;
      queue_adjusted_copy(chunk.in() + packed, in + offset, size, {plan.reduction.type},
                          plan.factor, blocks_, stream);
    });
    StreamMemOps().write(counters_of(stream_op).filled, chunk.number).queue(stream);
    if (!stream_op.is_captured()) same_gpu_threads_.count_one();
  }

  void copy_in(const Call& call, const Plan& plan, const Chunk& chunk, const StreamOp& stream_op) {
    cudaStream_t stream = stream_op.stream;
    if (!stream_op.is_captured()) same_gpu_threads_.await(call, chunk.number);
    StreamMemOps().wait(counters_of(stream_op).reduced, chunk.number).queue(stream);
    if (chunk.is_reduced_on_gpu()) return reduce_on_gpu(plan, chunk, stream);
    const int own = index_in(plan);
    if (plan.is_broadcast() && own == plan.root && !plan.is_compressed()) return;
    plan.for_each_output(own, chunk.plan, [&](size_t offset, size_t packed, size_t size, int) {
      if (time_sliced_)
        return queue_copy_by_engine(plan.out + offset, chunk.plan.out + packed, size, stream);
      queue_copy(plan.out + offset, chunk.plan.out + packed, size, stream);
    });
  }

  // The kernel reads the others' parts where they arrived, in pinned memory, which is faster than
  // copying them first.
  void reduce_on_gpu(const Plan& plan, const Chunk& chunk, cudaStream_t stream) const {
    const int own = index_in(plan);
    const size_t at = chunk.plan.skip - plan.skip;
    LocalReduceArgs args{{}, plan.ranks, plan.ranks, 1, chunk.plan.bytes, plan.reduction, 1};
    for (int rank = 0; rank < plan.ranks; ++rank)
      args.buffers[rank] = chunk.plan.out + chunk.plan.out_offset(rank);
    args.buffers[own] = plan.factor == 1
                            ? const_cast<std::byte*>(plan.in) + plan.in_offset(own) + at
                            : chunk.in() + chunk.plan.in_offset(own);
    args.buffers[plan.ranks] = plan.out + at;
    launch_local_reduce(args, blocks_for(args.bytes, kMinBlockBytes, blocks_), stream);
  }

  // On the progress thread.
  void run(const Call& call, const Plan& plan) override {
    const Chunking chunking = chunking_of(plan);
    for (size_t index = 0; index < chunking.count; ++index) {
      const Chunk chunk = chunk_of(chunking, index, reduced_);
      for (Backoff backoff(host_comm_.health()->oversubscribed());
           read((*counters_)->ordinary.filled) < chunk.number;) {
        host_comm_.health()->check();
        sleep_between_polls(backoff.next() / 4);
      }
      const UnblockHold hold(*host_comm_.health());
      host_comm_.run(call, chunk.plan);
      write((*counters_)->ordinary.reduced, chunk.number);
    }
    reduced_ += chunking.count;
  }

  // What a replay needs of a call, with copies of all that its plans point to.
  struct ReplayedCall {
    Call call;
    std::vector<size_t> bounds;
    std::vector<int> team;
    std::vector<Chunk> chunks{};
  };

  // After a failure the stream still gets each chunk, filled with NaN.
  void add_replay_task(const Call& call, Plan plan, const StreamOp& stream_op) {
    const auto replayed = std::make_shared<ReplayedCall>(
        ReplayedCall{call,
                     {plan.bounds, plan.bounds + (plan.bounds != nullptr ? plan.ranks + 1 : 0)},
                     {plan.team.ranks.begin(), plan.team.ranks.end()}});
    if (plan.bounds != nullptr) plan.bounds = replayed->bounds.data();
    plan.team.ranks = replayed->team;
    const Chunking chunking = chunking_of(plan);
    for (size_t index = 0; index < chunking.count; ++index)
      replayed->chunks.push_back(chunk_of(chunking, index, 0));

    ChunkCounters& counters = counters_of(stream_op);
    const auto task = [replayed, &counters, own = index_in(plan)](ReplayProxy& proxy) {
      const Call with_history = proxy.with_history(replayed->call);
      for (const Chunk& chunk : replayed->chunks) {
        proxy.await(counters.filled, chunk.number);
        const auto run_chunk = [&] {
          HostComm& comm = proxy.comm(with_history);
          const UnblockHold hold(*comm.health());
          comm.run(with_history, chunk.plan);
        };
        if (!proxy.attempt(run_chunk)) {
          chunk.plan.for_each_output(own, chunk.plan, [&](size_t, size_t packed, size_t size, int) {
            std::memset(chunk.plan.out + packed, 0xff, size);
          });
        }
        write(counters.reduced, chunk.number);
      }
    };
    stream_op.proxy->note_for_history(call);
    stream_op.add_replay_task(task, {&counters.filled, &counters.reduced});
  }

  // The host route reports its own waits to the monitor.
  void unblock() override { write((*counters_)->ordinary.reduced, kReleased); }

  HostComm& host_comm_;
  size_t capacity_;
  unsigned blocks_;  // Enough to keep PCIe busy.
  bool time_sliced_;
  bool by_nic_;  // Whether a chunk keeps to the NIC of the GPU that it came from.
  uint64_t queued_ = 0;
  uint64_t reduced_ = 0;
  SameGpuThreads same_gpu_threads_;
  std::optional<Pinned<std::byte>> chunks_;
  std::optional<Pinned<CounterPair>> counters_;
  std::optional<WaitRegistration> registration_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_staged_route(const SetupContext& setup) {
  return std::make_unique<StagedRoute>(setup);
}

}  // namespace tutti::cuda
