#include "collective/routes/memory_route.h"

#include <thread>

#include "collective/health/diagnosis.h"
#include "core/thresholds.h"

namespace tutti {

void MemoryRoute::run(const Call& call, const Plan& plan) {
  if (plan.out_bounds != nullptr) return alltoallv(call, plan);
  if (plan.in_region != nullptr && plan.bytes >= tuning.host_direct_bytes && direct(call, plan))
    return;
  const bool large = plan.to == Party::root
                         ? plan.bytes * (plan.ranks - 1) > tuning.one_shot_root_bytes
                         : plan.bytes * plan.ranks > tuning.one_shot_bytes;
  const Algorithm forced = plan.algorithm_or(forced_);
  const bool split = forced == Algorithm::two_shot || (large && forced != Algorithm::one_shot);
  if (plan.reduces() && !plan.has_parts() && split)
    two_shot(call, plan);
  else
    one_shot(call, plan);
}

// One step per window: sources post their input, and targets fold or copy it.
void MemoryRoute::one_shot(const Call& call, const Plan& plan) {
  const size_t piece = Geometry::piece_for(board_.slot_bytes(), plan.in_parts());
  const bool scaled = plan.factor != 1;
  for (size_t at = 0; at < plan.bytes; at += piece) {
    const Geometry window = plan.window(at, piece);
    std::byte* slot = board_.begin(call, plan.in_parts() * window.stride);
    plan.for_each_input(rank_, window, [&](size_t offset, size_t packed, size_t size, int target) {
      const bool for_us_alone =
          plan.to == Party::owner ? target == rank_ : plan.to == Party::root && plan.root == rank_;
      if (!for_us_alone || scaled) plan.load(offset, slot + packed, size);
    });
    board_.post(call);
    if (!plan.is_target(rank_)) continue;

    const auto input_of = [&](int source) {
      if (source == rank_ && !scaled) return plan.in + plan.in_offset(rank_) + at;
      return board_.await(call, source) + window.in_offset(rank_);
    };
    if (plan.reduces()) {
      for (int source = 0; source < plan.ranks; ++source) sources_[source] = input_of(source);
      if (const size_t size = window.length(0, rank_)) plan.fold(sources_, {{plan.out + at}}, size);
      continue;
    }
    for (int step = 0; step < plan.ranks; ++step) {
      const int source = (rank_ + step) % plan.ranks;
      const size_t size = plan.is_source(source) ? window.length(source, rank_) : 0;
      if (size == 0) continue;
      const std::byte* from = input_of(source);
      std::byte* to = plan.out + plan.out_offset(source) + at;
      if (to != from) std::memcpy(to, from, size);
    }
  }
}

// Two steps per window: ranks lay the others' shares on their trays, and each rank replaces its
// share there with the sum. So a cache line carries data on both of its ways between two cores.
void MemoryRoute::two_shot(const Call& call, const Plan& plan) {
  const bool scaled = plan.factor != 1;
  std::byte* tray = board_.tray(rank_);
  for (size_t at = 0; at < plan.bytes; at += board_.slot_bytes()) {
    const Range window{0, Range::clip(plan.bytes, at, board_.slot_bytes())};
    const Range own = window.share(rank_, plan.ranks, kCacheLine);
    const size_t end = own.begin + own.size;

    board_.begin(call, 0);
    plan.load(at, tray, scaled ? end : own.begin);
    plan.load(at + end, tray + end, window.size - end);
    board_.post(call);
    size_t sinks = 0;
    for (int rank = 0; rank < plan.ranks; ++rank) {
      board_.await(call, rank);
      std::byte* share = board_.tray(rank) + own.begin;
      sources_[rank] = rank == rank_ && !scaled ? plan.in + at + own.begin : share;
      if (plan.is_target(rank)) sinks_[sinks++] = rank == rank_ ? plan.out + at + own.begin : share;
    }

    board_.begin(call, 0);
    plan.fold(sources_, std::span(sinks_).first(sinks), own.size);
    board_.post(call);
    for (int step = 1; step < plan.ranks; ++step) {
      const int source = (rank_ + step) % plan.ranks;
      const Range theirs = window.share(source, plan.ranks, kCacheLine);
      board_.await(call, source);
      if (plan.is_target(rank_))
        std::memcpy(plan.out + at + theirs.begin, tray + theirs.begin, theirs.size);
    }
  }
}

// Only the two ranks of a pair know their count, so each target's cell of a slot has a heading.
void MemoryRoute::alltoallv(const Call& call, const Plan& plan) {
  struct Heading {
    size_t bytes;    // For this target.
    size_t longest;  // Of the source's parts, so that all take the same number of steps.
  };
  const size_t cell = board_.slot_bytes() / plan.ranks / kCacheLine * kCacheLine;
  const size_t piece = cell - sizeof(Heading);
  size_t longest = plan.bytes;
  for (size_t at = 0; at == 0 || at < longest; at += piece) {
    std::byte* slot = board_.begin(call, board_.slot_bytes());
    for (int target = 0; target < plan.ranks; ++target) {
      const Heading heading{plan.part(target).size, plan.bytes};
      std::memcpy(slot + target * cell, &heading, sizeof heading);
      if (const size_t size = Range::clip(heading.bytes, at, piece); size > 0 && target != rank_)
        plan.load(plan.in_offset(target) + at, slot + target * cell + sizeof heading, size);
    }
    board_.post(call);
    for (int step = 0; step < plan.ranks; ++step) {
      const int source = (rank_ + step) % plan.ranks;
      const std::byte* from = board_.await(call, source) + rank_ * cell;
      Heading heading{};
      std::memcpy(&heading, from, sizeof heading);
      const auto [place, expected] = plan.out_part(source);
      if (heading.bytes != expected)
        throw unpaired_counts(call, source, heading.bytes, rank_, expected);
      longest = std::max(longest, heading.longest);
      const size_t size = Range::clip(expected, at, piece);
      if (size == 0) continue;
      std::byte* to = plan.out + place + at;
      if (source == rank_)
        plan.load(plan.in_offset(rank_) + at, to, size);
      else
        std::memcpy(to, from + sizeof heading, size);
    }
  }
}

// Registered memory: one step to say where the buffers are, and one to say that the work is done.
// False, on all ranks, if the call has to go through the slots after all.
//
// In an allreduce each rank writes to the others' outputs. A rank that is stopped meanwhile would
// go on with that when it resumes, so a rank that fails then takes new pages for its output. It can
// do so only with pages that the output has to itself. The results at its ends go through the
// slots.
bool MemoryRoute::direct(const Call& call, const Plan& plan) {
  const bool writes_to_peers = plan.reduces() && plan.to == Party::all;
  // Threads are never stopped one by one, and a buffer of the program's may be freed after an
  // error.
  const bool waits_for_visitors = plan.in_region->among_threads || plan.out_region->among_threads;
  const bool may_need_new_pages = writes_to_peers && !waits_for_visitors;
  try {
    const std::optional<Ends> ends = locate_buffers(call, plan, may_need_new_pages);
    if (!ends) return false;
    std::byte* slot = board_.begin(call, std::max(ends->head.size, ends->tail.size));
    if (board_.enter()) {
      writes_to_peers ? allreduce_in_place(plan, *ends, slot) : work_in_place(plan);
      board_.post(call);
    }
    board_.leave();
    for (int peer = 0; peer < plan.ranks; ++peer) board_.await(call, peer);
    // A rank that has failed may have reused its input before this one read it.
    for (Waiter waiter(board_.health(), call); board_.was_evicted();)
      std::this_thread::sleep_for(waiter.pause(-1));
    std::copy_n(board_.await(call, 0), ends->head.size, plan.out + ends->head.begin);
    std::copy_n(board_.await(call, plan.ranks - 1), ends->tail.size, plan.out + ends->tail.begin);
    return true;
  } catch (...) {
    board_.health().fail(current_error());
    const Clock::duration patience = waits_for_visitors ? kLongestTimeout : kTimeToLeave;
    if (!board_.evict(patience) && may_need_new_pages) replace_pages(plan.out, plan.bytes);
    throw;
  }
}

std::optional<MemoryRoute::Ends> MemoryRoute::locate_buffers(const Call& call, const Plan& plan,
                                                             bool spares_ends) {
  struct Place {
    ptrdiff_t in;
    ptrdiff_t out;
    bool scaled;
  };
  Place place{plan.in - plan.in_region->data, plan.out - plan.out_region->data, plan.factor != 1};
  std::memcpy(board_.begin(call, sizeof place), &place, sizeof place);
  board_.post(call);

  bool scaled = false;
  size_t head = 0;
  size_t tail = 0;
  for (int peer = 0; peer < plan.ranks; ++peer) {
    std::memcpy(&place, board_.await(call, peer), sizeof place);
    sources_[peer] = plan.in_region->views[peer] + place.in;
    sinks_[peer] = plan.out_region->views[peer] + place.out;
    scaled |= place.scaled;
    // A region starts at a page.
    head = std::max(head, -static_cast<size_t>(place.out) & (page_bytes_ - 1));
    tail = std::max(tail, (place.out + plan.bytes) & (page_bytes_ - 1));
  }
  if (!spares_ends) head = tail = 0;
  // With little else left, the slots are the quicker way for all of it.
  if (scaled || 2 * (head + tail) > plan.bytes || std::max(head, tail) > board_.slot_bytes())
    return std::nullopt;
  return Ends{{0, head}, {plan.bytes - tail, tail}};
}

// Each rank folds one share into every output. The first and the last rank add the ends.
void MemoryRoute::allreduce_in_place(const Plan& plan, const Ends& ends, std::byte* slot) {
  size_t at = 0;
  const auto move_sources_to = [&](size_t offset) {
    for (auto& source : sources_) source += static_cast<ptrdiff_t>(offset - at);
    at = offset;
  };
  if (const Range end = rank_ == 0 ? ends.head : ends.tail;
      end.size > 0 && (rank_ == 0 || rank_ == plan.ranks - 1)) {
    move_sources_to(end.begin);
    plan.fold(sources_, {{slot}}, end.size);
  }
  const Range share =
      Range{ends.head.size, ends.tail.begin - ends.head.size}.share(rank_, plan.ranks, kCacheLine);
  move_sources_to(share.begin);
  for (auto& sink : sinks_) sink += share.begin;
  plan.fold(sources_, sinks_, share.size);
}

// Each rank writes its own output alone.
void MemoryRoute::work_in_place(const Plan& plan) {
  if (plan.reduces()) {
    const Range part = plan.part(rank_);
    for (auto& source : sources_) source += part.begin;
    return plan.fold(sources_, {{plan.out}}, part.size);
  }
  for (int step = 0; step < plan.ranks; ++step) {
    const int source = (rank_ + step) % plan.ranks;
    const std::byte* from = sources_[source] + plan.in_offset(rank_);
    std::byte* to = plan.out + plan.out_offset(source);
    if (plan.is_source(source) && to != from) std::memcpy(to, from, plan.length(source, rank_));
  }
}

}  // namespace tutti
