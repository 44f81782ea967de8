#include "cuda/dynamic_relay.h"

#include <tutti/cuda/grid.h>

#include "core/test_hooks.h"

namespace tutti::cuda {
namespace {

// Sets of cells: outgoing and incoming, for each chunk that can be under way.
constexpr size_t kCellSets = 2 * RelayStep::kLag;

// The chunk of a lone rank, whose one part needs no cell.
constexpr size_t kWholePart = size_t{1} << 56;

size_t bytes_of_counts_and_bounds(size_t ranks) {
  return round_up(ranks * sizeof(int64_t) + 2 * (ranks + 1) * sizeof(size_t), kGpuCacheLine);
}

}  // namespace

DynamicArgs make_dynamic_args(const Call& call, const Plan& plan) {
  const DynamicBuffers buffers = DynamicBuffers::of(call, plan);
  return {buffers.in_counts,
          buffers.out_counts,
          buffers.in.bytes,
          buffers.out.bytes,
          buffers.element,
          {},
          {}};
}

DynamicRelay::DynamicRelay(const SetupContext& setup)
    : host_comm_(setup.host_comm),
      rank_(host_comm_.rank()),
      ranks_(host_comm_.size()),
      chunk_bytes_(ranks_ == 1
                       ? kWholePart
                       : CollShape::chunk_bytes_for(thresholds.staged_bytes / kCellSets, ranks_)),
      cell_set_bytes_(ranks_ == 1 ? 0 : ranks_ * chunk_bytes_),
      blocks_(blocks_for(ranks_ * chunk_bytes_, kMinBlockBytes,
                         max_blocks_for(setup.device, host_comm_.settings(), 1.0 / 4))),
      same_gpu_threads_(setup, test_hooks.gpus_share_queues) {
  setup.on_all_ranks([&] {
    load_relay_kernel();
    words_.emplace(
        Mapping(sizeof(Words) + bytes_of_counts_and_bounds(ranks_) + kCellSets * cell_set_bytes_));
  });
  registration_.emplace(*host_comm_.health(), static_cast<WatchedWait&>(*this));
}

int64_t* DynamicRelay::pinned_counts() const {
  return reinterpret_cast<int64_t*>(words_->get() + 1);
}

size_t* DynamicRelay::pinned_bounds() const {
  return reinterpret_cast<size_t*>(pinned_counts() + ranks_);
}

std::byte* DynamicRelay::cells(bool incoming, size_t chunk) const {
  return reinterpret_cast<std::byte*>(pinned_counts()) + bytes_of_counts_and_bounds(ranks_) +
         (chunk % RelayStep::kLag * 2 + (incoming ? 1 : 0)) * cell_set_bytes_;
}

DynamicRelay::Sizes DynamicRelay::sizes_of(const Call& call, const Plan& plan) const {
  const DynamicBuffers buffers = DynamicBuffers::of(call, plan);
  const size_t capacity = std::max({buffers.in.bytes, buffers.out.bytes, size_t{1}});
  return {buffers.in.bytes, buffers.out.bytes, buffers.element, divide_up(capacity, chunk_bytes_)};
}

void DynamicRelay::enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) {
  plan.log_dispatch(call, {name(RouteKind::staged), "", "relay", blocks_});
  const Sizes sizes = sizes_of(call, plan);
  const bool is_ordinary = !stream_op.is_captured();
  Counters& counters = is_ordinary ? (*words_)->ordinary : (*words_)->replayed;
  // First, since CUDA calls block once the stream is full, and only this task can drain it.
  if (is_ordinary)
    host_comm_.progress().submit(*this, call, plan);
  else
    add_replay_task(call, sizes, stream_op);
  const uint64_t earlier = is_ordinary ? std::exchange(queued_, queued_ + 1 + sizes.chunks) : 0;

  // Ranks differ in their number of steps, so threads tell each other of those within each call.
  const uint64_t start_of_call = calls_ << 32;
  const auto signal = [&](uint64_t number) {
    StreamMemOps().write(counters.filled, earlier + number).queue(stream_op.stream);
    if (is_ordinary) same_gpu_threads_.count_to(start_of_call + number);
  };
  const auto await = [&](uint64_t number) {
    if (is_ordinary) same_gpu_threads_.await(call, start_of_call + number);
    StreamMemOps().wait(counters.carried, earlier + number).queue(stream_op.stream);
  };

  RelayStep step{plan.in,         plan.out, make_dynamic_args(call, plan),
                 rank_,           ranks_,   &(*words_)->has_failed,
                 pinned_bounds(), nullptr,  nullptr,
                 chunk_bytes_,    0,        false};
  queue_copy(pinned_counts(), step.dynamic.in_counts, ranks_ * sizeof(int64_t), stream_op.stream);
  signal(1);
  await(1);
  for (; step.number < sizes.chunks + RelayStep::kLag; ++step.number) {
    if (step.number >= RelayStep::kLag) await(2 + step.number - RelayStep::kLag);
    step.outgoing = cells(false, step.number);
    step.incoming = cells(true, step.number);
    step.is_last = step.number + 1 == sizes.chunks + RelayStep::kLag;
    launch_relay_step(step, blocks_, stream_op.stream);
    if (step.number < sizes.chunks) signal(2 + step.number);
    if (step.number + 1 == sizes.chunks && is_ordinary) same_gpu_threads_.count_to(++calls_ << 32);
  }
  stream_op.signal_completion();
}

// Each rank tells each other its count, and how long its longest part for any other is. Returns
// the longest of all.
size_t DynamicRelay::exchange_counts(HostComm& comm, Workspace& workspace, const Call& call,
                                     const Sizes& sizes) {
  const size_t ranks = ranks_;
  workspace.counts.resize(5 * ranks);
  int64_t* sent = workspace.counts.data();
  int64_t* received = sent + 2 * ranks;
  int64_t* out_counts = received + 2 * ranks;
  const int64_t* in_counts = pinned_counts();
  counts_to_bounds(call, rank_, {in_counts, ranks}, sizes.element, sizes.in_bytes,
                   CountsFault::Kind::past_input, workspace.bounds);
  int64_t longest = 0;
  for (int peer = 0; peer < ranks_; ++peer)
    longest = std::max(longest, peer == rank_ ? 0 : in_counts[peer]);
  for (size_t peer = 0; peer < ranks; ++peer) {
    sent[2 * peer] = in_counts[peer];
    sent[2 * peer + 1] = longest;
  }
  comm.run(call, {{Role::owner, Role::owner, sizeof(int64_t), ranks_, 0, 2 * sizeof(int64_t)},
                  reinterpret_cast<std::byte*>(sent),
                  reinterpret_cast<std::byte*>(received)});
  for (size_t peer = 0; peer < ranks; ++peer) {
    out_counts[peer] = received[2 * peer];
    longest = std::max(longest, received[2 * peer + 1]);
  }
  counts_to_bounds(call, rank_, {out_counts, ranks}, sizes.element, sizes.out_bytes,
                   CountsFault::Kind::past_output, workspace.out_bounds);
  std::copy(workspace.out_bounds.begin(), workspace.out_bounds.end(),
            std::copy(workspace.bounds.begin(), workspace.bounds.end(), pinned_bounds()));
  return longest * sizes.element;
}

// `await(word, value)` waits for the stream. There is always a first round, so that no rank ends
// the call before all have checked their counts.
template <class Await>
void DynamicRelay::carry(HostComm& comm, Workspace& workspace, const Call& call, const Sizes& sizes,
                         Counters& counters, uint64_t earlier, Await await) {
  await(counters.filled, earlier + 1);
  size_t longest = 0;
  {
    const UnblockHold hold(*comm.health());
    longest = exchange_counts(comm, workspace, call, sizes);
    write(counters.carried, earlier + 1);
  }
  for (size_t chunk = 0; chunk == 0 || chunk * chunk_bytes_ < longest; ++chunk) {
    const size_t at = chunk * chunk_bytes_;
    Plan round{{.from = Role::owner,
                .to = Role::owner,
                .unit = static_cast<uint8_t>(size_of(call.type)),
                .ranks = ranks_,
                .bytes = Range::clip(longest, at, chunk_bytes_),
                .bounds = workspace.bounds.data(),
                .skip = at,
                .stride = chunk_bytes_},
               cells(false, chunk),
               cells(true, chunk)};
    round.omits_own = true;
    round.whole.out_bounds = workspace.out_bounds.data();
    if (chunk < sizes.chunks) await(counters.filled, earlier + 2 + chunk);
    const UnblockHold hold(*comm.health());
    comm.run(call, round);
    if (chunk < sizes.chunks) write(counters.carried, earlier + 2 + chunk);
  }
  write(counters.carried, earlier + 1 + sizes.chunks);
}

// On the progress thread. Its writes may undo the release of a failure, so it repeats that.
void DynamicRelay::run(const Call& call, const Plan& plan) {
  Health& health = *host_comm_.health();
  try {
    const Sizes sizes = sizes_of(call, plan);
    carry(host_comm_, of_progress_, call, sizes, (*words_)->ordinary,
          std::exchange(carried_, carried_ + 1 + sizes.chunks),
          [&](const uint64_t& word, uint64_t value) {
            for (Backoff backoff(health.oversubscribed()); read(word) < value;) {
              health.check();
              sleep_between_polls(backoff.next() / 4);
            }
          });
  } catch (...) {
    health.fail(current_error());
  }
  if (health.failed()) unblock();
}

void DynamicRelay::add_replay_task(const Call& call, const Sizes& sizes,
                                   const StreamOp& stream_op) {
  Counters& counters = (*words_)->replayed;
  const auto replay = [this, call, sizes, &counters](ReplayProxy& proxy) {
    const bool has_carried = proxy.attempt([&] {
      carry(proxy.comm(call), of_replays_, call, sizes, counters, 0,
            [&](const uint64_t& word, uint64_t value) { proxy.await(word, value); });
    });
    if (has_carried) return;
    write((*words_)->has_failed, 1);
    write(counters.carried, kReleased);
  };
  stream_op.add_replay_task(replay, {&counters.filled, &counters.carried});
}

// The host route reports its own waits to the monitor.
void DynamicRelay::unblock() {
  write((*words_)->has_failed, 1);
  write((*words_)->ordinary.carried, kReleased);
}

}  // namespace tutti::cuda
