#include "collective/schedules/executor.h"

#include <algorithm>

#include "core/error.h"
#include "core/types.h"

namespace tutti {

void Executor::run(const Call& call, const Plan& plan, const Schedule& schedule,
                   const std::byte* from, std::byte* to) {
  for (size_t round = 0; round < schedule.rounds(); ++round) {
    const auto landing = [](const Step& step) {
      return step.kind == Step::Kind::reduce ? round_up(step.range.size, 16) : 0;
    };
    size_t needed = 0;
    for (const Step& step : schedule[round]) needed += landing(step);
    if (arrivals_.size() < needed) arrivals_.resize(needed);

    transfers_.clear();
    std::byte* free = arrivals_.data();
    for (const Step& step : schedule[round]) {
      std::byte* data = step.kind == Step::Kind::send
                            ? const_cast<std::byte*>(from) + step.range.begin
                        : step.kind == Step::Kind::receive ? to + step.range.begin
                                                           : free;
      free += landing(step);
      transfers_.push_back(
          {&step, &mesh_.to(step.peer, plan.card), data, {call.stamp, step.label}});
    }
    move_all(call);
    fold_arrivals(plan, to);
  }
}

void Executor::move_all(const Call& call) {
  Waiter waiter(health_, call);
  microseconds sleep = 0us;  // Above zero, a sweep arms the transports before it tries them.
  while (true) {
    ++sweep_;
    wakeups_.clear();
    bool moved = false;
    const Transfer* awaited = nullptr;
    for (Transfer& transfer : transfers_) {
      uint64_t& busy = busy_[2 * transfer.step->peer + (transfer.sends() ? 1 : 0)];
      if (transfer.done() || busy == sweep_) continue;
      if (sleep > 0us) {
        const auto [descriptor, events] =
            transfer.transport->arm(transfer.step->peer, transfer.sends());
        wakeups_.push_back({descriptor, events, 0});
        if (descriptor < 0) sleep = std::min(sleep, 1000us);
      }
      moved |= advance(call, transfer, waiter);
      if (transfer.done()) continue;
      busy = sweep_;
      if (awaited == nullptr || awaited->sends()) awaited = &transfer;
    }
    if (awaited == nullptr) return;
    if (moved)
      waiter.progressed();
    else if (sleep > 0us)
      poll_for(wakeups_, sleep);
    sleep = moved ? 0us : waiter.pause(awaited->step->peer);
  }
}

bool Executor::advance(const Call& call, Transfer& transfer, Waiter& waiter) {
  const int peer = transfer.step->peer;
  const size_t before = transfer.moved;
  const size_t head = std::min(before, sizeof(Header));
  std::byte* header = reinterpret_cast<std::byte*>(&transfer.header) + head;
  std::byte* data = transfer.data + (before - head);
  const size_t size = transfer.step->range.size - (before - head);
  const auto attempt = [&](auto move) {
    try {
      transfer.moved += move();
    } catch (const Error& error) {
      if (error.code() != ErrorCode::peer_lost) throw;
      waiter.lose(peer, error);
    }
  };

  if (transfer.sends()) {
    attempt([&] {
      return transfer.transport->send(peer, {header, sizeof(Header) - head}, {data, size});
    });
    return transfer.moved > before;
  }
  if (head < sizeof(Header)) {
    attempt([&] { return transfer.transport->receive(peer, header, sizeof(Header) - head); });
    if (transfer.moved < sizeof(Header)) return transfer.moved > before;
    check_header(call, transfer, waiter);
  }
  if (size > 0) attempt([&] { return transfer.transport->receive(peer, data, size); });
  return transfer.moved > before;
}

void Executor::check_header(const Call& call, const Transfer& transfer, Waiter& waiter) {
  const Step& step = *transfer.step;
  if (transfer.header.stamp != call.stamp) waiter.dispute(step.peer);
  if (transfer.header.label == step.label) return;
  const size_t unit = size_of(call.type);
  health_.raise(
      {ErrorCode::mismatch,
       fmt::format(
           "ranks disagree on call {} ({}): rank {} sends {} elements to rank {}, which expects {}",
           call.sequence, name(call.collective), step.peer, transfer.header.label / unit, rank_,
           step.label / unit),
       {std::min(step.peer, rank_), std::max(step.peer, rank_)}});
}

void Executor::fold_arrivals(const Plan& plan, std::byte* to) {
  std::erase_if(transfers_,
                [](const Transfer& transfer) { return transfer.step->kind != Step::Kind::reduce; });
  for (auto next = transfers_.begin(); next != transfers_.end();) {
    const Step& step = *next->step;
    std::byte* own = to + step.range.begin;
    terms_.assign(1, {rank_, own});
    for (; next != transfers_.end() && next->step->range.begin == step.range.begin; ++next) {
      terms_.emplace_back(next->step->peer, next->data);
    }
    std::sort(terms_.begin(), terms_.end());
    sources_.clear();
    for (const auto& [rank, data] : terms_) sources_.push_back(data);
    plan.fold(sources_, {&own, 1}, step.range.size, step.completes);
  }
}

}  // namespace tutti
