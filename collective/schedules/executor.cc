#include "collective/schedules/executor.h"

#include <algorithm>

#include "collective/health/diagnosis.h"
#include "core/error.h"
#include "core/hash.h"
#include "core/thresholds.h"

namespace tutti {
namespace {

// A transport with no descriptor cannot wake a sleeping thread, and is polled at least this often.
constexpr auto kMaxSleepWithoutWakeup = 1000us;

// Runs `io`. If the connection breaks, the monitor finds out why.
template <class Io>
auto or_lose(Waiter& waiter, int peer, Io io) {
  try {
    return io();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) throw;
    waiter.lose(peer, error);
  }
}

}  // namespace

void Executor::run(const Call& call, const Plan& plan, const Schedule& schedule,
                   const Buffers& buffers, Meanwhile* meanwhile) try {
  partial_sums_.clear();
  for (size_t round = 0; round < schedule.rounds(); ++round) {
    begin_round(call, plan, schedule[round], buffers);
    if (!reduces_.empty()) assign_scratch(plan.team.index_or(rank_));
    prepare_posted();
    progress_round(call, plan, meanwhile);
    for (PendingReduce& pending : reduces_) {
      if (pending.is_deferred) reduce_slice(plan, pending);
    }
  }
} catch (...) {
  transports_.cancel();
  throw;
}

// How many ranks' inputs this rank's data in the step's range sums.
uint32_t Executor::inputs_in(const Step& step) const {
  if (step.from_input) return 1;
  const auto latest = std::find_if(
      partial_sums_.rbegin(), partial_sums_.rend(),
      [&](const PartialSum& sum) { return step.range.begin - sum.range.begin < sum.range.size; });
  return latest == partial_sums_.rend() ? 1 : latest->inputs;
}

void Executor::begin_round(const Call& call, const Plan& plan, std::span<const Step> steps,
                           const Buffers& buffers) {
  const auto read = [&](const Step& step) -> const std::byte* {
    const size_t at = step.range.begin;
    if (!step.from_input) return buffers.work + at;
    return buffers.in +
           (buffers.stride == 0 ? at : plan.part(static_cast<int>(at / buffers.stride)).begin);
  };
  transfers_.clear();
  transfers_.reserve(steps.size());
  wakeups_.reserve(steps.size());
  reduces_.clear();
  operands_.clear();
  for (const Step& step : steps) {
    std::byte* data = step.kind == Step::Kind::send ? const_cast<std::byte*>(read(step))
                                                    : buffers.work + step.range.begin;
    const int peer = plan.team.rank_of(step.peer);
    transfers_.push_back({&step,
                          peer,
                          data,
                          {0, step.range.size},
                          {call.signature, step.total_bytes, inputs_in(step)},
                          step.range.size,
                          transports_.zero_copy_to(peer, step.range.size)});
    if (step.kind != Step::Kind::reduce) continue;
    if (reduces_.empty() || reduces_.back().destination != data) {
      reduces_.push_back({&step, read(step), data, {operands_.size(), 1}, false});
      operands_.push_back(nullptr);
    }
    operands_.push_back(&transfers_.back());
    ++reduces_.back().operands.size;
  }
}

// Gives each incoming operand its scratch memory, and sorts each reduction's operands by rank. A
// deferred reduction needs room for whole messages; any other, for one slice of each. A posted
// message is reduced by pieces, and has room for as many as fit in its share of the scratch.
void Executor::assign_scratch(int own_index) {
  const size_t budget = thresholds.max_full_slices * thresholds.slice_bytes;
  const size_t messages = operands_.size() - reduces_.size();
  const size_t stream_slice =
      CollShape::chunk_bytes_for(budget, std::max(messages, thresholds.max_full_slices));
  const size_t piece = thresholds.piece_bytes;
  const size_t posted_capacity = std::max<size_t>(budget / messages / piece, 1) * piece;
  size_t needed = 0;
  for (PendingReduce& pending : reduces_) {
    const size_t size = pending.step->range.size;
    pending.is_deferred =
        std::any_of(transfers_.begin(), transfers_.end(), [&](const Transfer& other) {
          return other.sends() && other.data < pending.destination + size &&
                 pending.destination < other.data + other.slice.size;
        });
    const auto operands =
        std::span(operands_).subspan(pending.operands.begin, pending.operands.size);
    const bool has_posted = std::any_of(operands.begin() + 1, operands.end(),
                                        [](auto* one) { return one->zero_copy != nullptr; });
    const size_t slice = pending.is_deferred ? size : has_posted ? piece : stream_slice;
    for (Transfer* operand : operands.subspan(1)) {
      operand->slice.size = std::min(size, slice);
      operand->capacity =
          std::min(size, operand->zero_copy != nullptr ? std::max(slice, posted_capacity) : slice);
      needed += round_up(operand->capacity, kCacheLine);
    }
    const auto index = [&](const Transfer* operand) {
      return operand != nullptr ? operand->step->peer : own_index;
    };
    std::sort(operands.begin(), operands.end(),
              [&](const Transfer* a, const Transfer* b) { return index(a) < index(b); });
  }
  if (scratch_.size() < needed) scratch_.resize(needed);
  std::byte* free = scratch_.data();
  for (Transfer* operand : operands_) {
    if (operand != nullptr)
      operand->data = std::exchange(free, free + round_up(operand->capacity, kCacheLine));
  }
}

// Receives are posted before their header has been checked. So the key holds all that the check
// compares, and the data of a call that differs matches none of them.
void Executor::prepare_posted() {
  posted_.clear();
  for (Transfer& transfer : transfers_) {
    if (transfer.zero_copy == nullptr) continue;
    posted_.reserve(transfers_.size());
    const uint64_t key = mix(mix(transfer.header.signature, transfer.header.total_bytes),
                             ++posted_counts_[transfer.direction()]);
    transfer.posted = &posted_.emplace_back(*transfer.zero_copy, transfer.peer, transfer.sends(),
                                            key, std::span(transfer.data, transfer.capacity),
                                            transfer.step->range.size);
  }
}

void Executor::progress_round(const Call& call, const Plan& plan, Meanwhile* meanwhile) {
  Waiter waiter(health_, call);
  microseconds sleep = 0us;  // Above zero, a sweep arms the transports before it tries them.
  while (true) {
    ++sweep_;
    wakeups_.clear();
    bool moved = false;
    bool finished = true;
    const Transfer* awaited = nullptr;
    for (Transfer& transfer : transfers_) {
      if (transfer.done()) continue;
      uint64_t& busy = busy_[transfer.direction()];
      const bool streams = busy != sweep_ && transfer.can_stream();
      if (sleep > 0us && (streams || transfer.awaits_posted())) arm(transfer, sleep);
      if (streams) moved |= advance(call, transfer, waiter);
      if (transfer.posted != nullptr) {
        moved |= or_lose(waiter, transfer.peer,
                         [&] { return transfer.posted->advance(transfer.slice.begin); });
      }
      if (!transfer.has_streamed()) busy = sweep_;
      finished &= transfer.done();
      // Report a receive to the monitor in preference to a send.
      if ((streams || transfer.awaits_posted()) && (awaited == nullptr || awaited->sends()))
        awaited = &transfer;
    }
    // One slice at a time, so that the room which it frees is posted again at once.
    for (PendingReduce& pending : reduces_) {
      if (pending.is_deferred) continue;
      if (moved || !posted_.empty()) moved |= reduce_slice(plan, pending);
      finished &= pending.done;
    }
    if (finished) return;
    if (meanwhile != nullptr) moved |= meanwhile->step();
    if (moved)
      waiter.progressed();
    else if (sleep > 0us)
      poll_for(wakeups_, sleep);
    sleep = moved ? 0us : waiter.pause(awaited->peer, [&] {
      return transports_.in_flight_from(awaited->peer);
    });
  }
}

void Executor::arm(const Transfer& transfer, microseconds& sleep) {
  const auto [descriptor, events] =
      transports_.to(transfer.peer).arm(transfer.peer, transfer.sends());
  wakeups_.push_back({descriptor, events, 0});
  if (descriptor < 0) sleep = std::min(sleep, kMaxSleepWithoutWakeup);
}

// Moves as much of one transfer as its stream allows. Returns whether any bytes moved.
bool Executor::advance(const Call& call, Transfer& transfer, Waiter& waiter) {
  const int peer = transfer.peer;
  Transport& transport = transports_.to(peer);
  const size_t before = transfer.moved;
  const size_t head = std::min(before, sizeof(Header));
  std::byte* header = reinterpret_cast<std::byte*>(&transfer.header) + head;
  const size_t filled = transfer.posted != nullptr ? 0 : before - head - transfer.slice.begin;
  std::byte* data = transfer.data + filled;
  const size_t size = transfer.posted != nullptr ? 0 : transfer.slice.size - filled;
  const auto attempt = [&](auto io) { transfer.moved += or_lose(waiter, peer, io); };

  if (transfer.sends()) {
    attempt([&] { return transport.send(peer, {header, sizeof(Header) - head}, {data, size}); });
    return transfer.moved > before;
  }
  if (head < sizeof(Header)) {
    attempt([&] { return transport.receive(peer, header, sizeof(Header) - head); });
    if (transfer.moved < sizeof(Header)) return transfer.moved > before;
    check_header(call, transfer, waiter);
  }
  if (size > 0) attempt([&] { return transport.receive(peer, data, size); });
  return transfer.moved > before;
}

void Executor::check_header(const Call& call, const Transfer& transfer, Waiter& waiter) {
  const Step& step = *transfer.step;
  if (transfer.header.signature != call.signature) waiter.report_mismatch(transfer.peer);
  if (transfer.header.total_bytes != step.total_bytes)
    health_.raise(
        unpaired_counts(call, transfer.peer, transfer.header.total_bytes, rank_, step.total_bytes));
}

// Reduces the current slice if it has arrived from every peer, and moves the transfers on to the
// next. Returns whether it did.
bool Executor::reduce_slice(const Plan& plan, PendingReduce& pending) {
  const auto operands = std::span(operands_).subspan(pending.operands.begin, pending.operands.size);
  const auto has_arrived = [](const Transfer* operand) {
    return operand == nullptr || operand->is_full();
  };
  if (pending.done || !std::all_of(operands.begin(), operands.end(), has_arrived)) return false;
  const Range slice = operands[operands[0] == nullptr ? 1 : 0]->slice;
  sources_.clear();
  for (const Transfer* operand : operands)
    sources_.push_back(operand != nullptr ? operand->slice_data() : pending.own + slice.begin);
  weights_.clear();
  uint32_t inputs = 0;
  for (size_t i = 0; i < operands.size() && plan.reduction.averages_floats(); ++i) {
    const uint32_t count = operands[i] != nullptr
                               ? std::clamp<uint64_t>(operands[i]->header.inputs, 1, kMaxRanks)
                               : inputs_in(*pending.step);
    weights_.push_back(static_cast<float>(plan.reduction.partial(count).divisor));
    inputs += count;
  }
  plan.reduce(sources_, {{pending.destination + slice.begin}}, slice.size,
              pending.step->is_final ? plan.reduction : plan.reduction.partial(inputs),
              weights_.data());
  const size_t end = slice.begin + slice.size;
  pending.done = end == pending.step->range.size;
  if (pending.done && inputs > 0) partial_sums_.push_back({pending.step->range, inputs});
  for (Transfer* operand : operands) {
    if (operand != nullptr)
      operand->slice = {end, Range::clip(pending.step->range.size, end, slice.size)};
  }
  return true;
}

}  // namespace tutti
