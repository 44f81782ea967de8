#include "collective/schedules/executor.h"

#include <algorithm>

#include "collective/health/diagnosis.h"
#include "core/error.h"
#include "core/thresholds.h"

namespace tutti {

void Executor::run(const Call& call, const Plan& plan, const Schedule& schedule,
                   const Buffers& buffers) {
  partial_sums_.clear();
  for (size_t round = 0; round < schedule.rounds(); ++round) {
    open_round(call, plan, schedule[round], buffers);
    if (!reduces_.empty()) place_arrivals(plan.team.index_or(rank_));
    move_all(call, plan);
    for (PendingReduce& reduce_op : reduces_) {
      if (reduce_op.waits) reduce_slice(plan, reduce_op);
    }
  }
}

uint32_t Executor::inputs_in(const Step& step) const {
  if (step.from_input) return 1;
  const auto latest = std::find_if(
      partial_sums_.rbegin(), partial_sums_.rend(),
      [&](const PartialSum& sum) { return step.range.begin - sum.range.begin < sum.range.size; });
  return latest == partial_sums_.rend() ? 1 : latest->inputs;
}

void Executor::open_round(const Call& call, const Plan& plan, std::span<const Step> steps,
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
  terms_.clear();
  for (const Step& step : steps) {
    std::byte* data = step.kind == Step::Kind::send ? const_cast<std::byte*>(read(step))
                                                    : buffers.work + step.range.begin;
    transfers_.push_back({&step,
                          plan.team.rank_of(step.peer),
                          data,
                          {0, step.range.size},
                          {call.signature, step.total_bytes, inputs_in(step)}});
    if (step.kind != Step::Kind::reduce) continue;
    if (reduces_.empty() || reduces_.back().sink != data) {
      reduces_.push_back({&step, read(step), data, {terms_.size(), 1}, false});
      terms_.push_back(nullptr);
    }
    terms_.push_back(&transfers_.back());
    ++reduces_.back().terms.size;
  }
}

void Executor::place_arrivals(int own_index) {
  const size_t slice = CollShape::chunk_bytes_for(
      16 * thresholds.slice_bytes, std::max<size_t>(terms_.size() - reduces_.size(), 16));
  size_t needed = 0;
  for (PendingReduce& reduce_op : reduces_) {
    const size_t size = reduce_op.step->range.size;
    reduce_op.waits = std::any_of(transfers_.begin(), transfers_.end(), [&](const Transfer& other) {
      return other.sends() && other.data < reduce_op.sink + size &&
             reduce_op.sink < other.data + other.open.size;
    });
    const auto terms = std::span(terms_).subspan(reduce_op.terms.begin, reduce_op.terms.size);
    for (Transfer* term : terms.subspan(1)) {
      term->open.size = reduce_op.waits ? size : std::min(size, slice);
      needed += round_up(term->open.size, kCacheLine);
    }
    const auto index = [&](const Transfer* term) {
      return term != nullptr ? term->step->peer : own_index;
    };
    std::sort(terms.begin(), terms.end(),
              [&](const Transfer* a, const Transfer* b) { return index(a) < index(b); });
  }
  if (arrivals_.size() < needed) arrivals_.resize(needed);
  std::byte* free = arrivals_.data();
  for (Transfer* term : terms_) {
    if (term != nullptr)
      term->data = std::exchange(free, free + round_up(term->open.size, kCacheLine));
  }
}

void Executor::move_all(const Call& call, const Plan& plan) {
  Waiter waiter(health_, call);
  microseconds sleep = 0us;  // Above zero, a sweep arms the transports before it tries them.
  while (true) {
    ++sweep_;
    wakeups_.clear();
    bool moved = false;
    bool finished = true;
    const Transfer* awaited = nullptr;
    for (Transfer& transfer : transfers_) {
      uint64_t& busy = busy_[2 * transfer.peer + (transfer.sends() ? 1 : 0)];
      if (transfer.done() || busy == sweep_) continue;
      const bool has_room = !transfer.is_full();
      if (has_room && sleep > 0us) {
        const auto [descriptor, events] =
            transports_.to(transfer.peer).arm(transfer.peer, transfer.sends());
        wakeups_.push_back({descriptor, events, 0});
        if (descriptor < 0) sleep = std::min(sleep, 1000us);
      }
      if (has_room) moved |= advance(call, transfer, waiter);
      if (transfer.done()) continue;
      busy = sweep_;
      finished = false;
      if (has_room && (awaited == nullptr || awaited->sends())) awaited = &transfer;
    }
    for (PendingReduce& reduce_op : reduces_) {
      if (moved && !reduce_op.waits) reduce_slice(plan, reduce_op);
    }
    if (finished) return;
    if (moved)
      waiter.progressed();
    else if (sleep > 0us)
      poll_for(wakeups_, sleep);
    sleep = moved ? 0us : waiter.pause(awaited->peer, [&] {
      return transports_.in_flight_from(awaited->peer);
    });
  }
}

bool Executor::advance(const Call& call, Transfer& transfer, Waiter& waiter) {
  const int peer = transfer.peer;
  Transport& transport = transports_.to(peer);
  const size_t before = transfer.moved;
  const size_t head = std::min(before, sizeof(Header));
  std::byte* header = reinterpret_cast<std::byte*>(&transfer.header) + head;
  const size_t filled = before - head - transfer.open.begin;
  std::byte* data = transfer.data + filled;
  const size_t size = transfer.open.size - filled;
  const auto attempt = [&](auto move) {
    try {
      transfer.moved += move();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost) throw;
      waiter.lose(peer, error);
    }
  };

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

// If all of the slice has arrived.
void Executor::reduce_slice(const Plan& plan, PendingReduce& reduce_op) {
  const auto terms = std::span(terms_).subspan(reduce_op.terms.begin, reduce_op.terms.size);
  const auto is_there = [](const Transfer* term) { return term == nullptr || term->is_full(); };
  if (reduce_op.done || !std::all_of(terms.begin(), terms.end(), is_there)) return;
  const Range slice = terms[terms[0] == nullptr ? 1 : 0]->open;
  sources_.clear();
  for (const Transfer* term : terms)
    sources_.push_back(term != nullptr ? term->data : reduce_op.own + slice.begin);
  weights_.clear();
  uint32_t inputs = 0;
  for (size_t i = 0; i < terms.size() && plan.reduction.averages_floats(); ++i) {
    const uint32_t count = terms[i] != nullptr
                               ? std::clamp<uint64_t>(terms[i]->header.inputs, 1, kMaxRanks)
                               : inputs_in(*reduce_op.step);
    weights_.push_back(static_cast<float>(plan.reduction.partial(count).divisor));
    inputs += count;
  }
  plan.reduce(sources_, {{reduce_op.sink + slice.begin}}, slice.size,
              reduce_op.step->is_final ? plan.reduction : plan.reduction.partial(inputs),
              weights_.data());
  const size_t end = slice.begin + slice.size;
  reduce_op.done = end == reduce_op.step->range.size;
  if (reduce_op.done && inputs > 0) partial_sums_.push_back({reduce_op.step->range, inputs});
  for (Transfer* term : terms) {
    if (term != nullptr)
      term->open = {end, Range::clip(reduce_op.step->range.size, end, slice.size)};
  }
}

}  // namespace tutti
