#include "collective/routes/memory_route.h"

#include <thread>

#include "collective/health/diagnosis.h"
#include "collective/routes/memory_protocol.h"

namespace tutti {

void MemoryRoute::run(const Call& call, const Plan& plan) {
  const auto log_dispatch = [&](const char* algorithm) {
    plan.log_dispatch(call, {name(RouteKind::memory), algorithm});
  };
  switch (choose_memory_protocol(plan, plan.algorithm_or(forced_), thresholds)) {
    case MemoryProtocol::alltoallv:
      log_dispatch(name(Algorithm::one_shot));
      return alltoallv(call, plan);
    case MemoryProtocol::one_shot:
      log_dispatch(name(Algorithm::one_shot));
      return one_shot(call, plan);
    case MemoryProtocol::pairwise:
      log_dispatch(name(Algorithm::one_shot));
      return plan.reduces() ? pairwise_reduce(call, plan) : pairwise_copy(call, plan);
    case MemoryProtocol::two_shot:
      log_dispatch(name(Algorithm::two_shot));
      return two_shot(call, plan, OneSpan{plan});
    case MemoryProtocol::zero_copy:
      if (zero_copy(call, plan)) return log_dispatch(kZeroCopyName);
      return run(call, plan.step_on(plan, plan.in, plan.out));  // As ordinary memory.
  }
}

bool MemoryRoute::run_unpacked(const Call& call, const Plan& plan,
                               std::span<const BufferRef> buffers) {
  if (plan.bytes < buffers.size() * thresholds.min_span_bytes ||
      !suits_two_shots(plan, plan.algorithm_or(forced_), thresholds))
    return false;
  plan.log_dispatch(call, {name(RouteKind::memory), name(Algorithm::two_shot)});
  batch_.assign(buffers);
  two_shot(call, plan, batch_);
  return true;
}

// One step for each chunk: sources publish their input, and targets reduce or copy it.
void MemoryRoute::one_shot(const Call& call, const Plan& plan) {
  const size_t chunk_bytes = CollShape::chunk_bytes_for(slots_.slot_bytes(), plan.in_parts());
  const bool scaled = plan.factor != 1;
  for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
    const CollShape chunk = plan.chunk(at, chunk_bytes);
    std::byte* slot = slots_.begin(call, plan.in_parts() * chunk.stride);
    plan.for_each_input(rank_, chunk, [&](size_t offset, size_t packed, size_t size, int target) {
      const bool for_us_alone =
          plan.to == Role::owner ? target == rank_ : plan.to == Role::root && plan.root == rank_;
      if (!for_us_alone || scaled) plan.load(offset, slot + packed, size);
    });
    slots_.publish(call);
    if (!plan.is_target(rank_)) continue;

    const auto input_of = [&](int source) {
      if (source == rank_ && !scaled) return plan.in + plan.in_offset(rank_) + at;
      return slots_.await(call, source) + chunk.in_offset(rank_);
    };
    if (plan.reduces()) {
      for (int source = 0; source < plan.ranks; ++source) sources_[source] = input_of(source);
      if (const size_t size = chunk.length(0, rank_))
        plan.reduce(sources_, {{plan.out + at}}, size);
      continue;
    }
    for (int step = 0; step < plan.ranks; ++step) {
      const int source = (rank_ + step) % plan.ranks;
      const size_t size = plan.is_source(source) ? chunk.length(source, rank_) : 0;
      if (size == 0) continue;
      const std::byte* from = input_of(source);
      std::byte* to = plan.out + plan.out_offset(source) + at;
      if (to != from) copy_bytes(to, from, size);
    }
  }
}

// One shot through the pairs' cells, for calls in which no two ranks receive the same bytes.
void MemoryRoute::pairwise_reduce(const Call& call, const Plan& plan) {
  const bool scaled = plan.factor != 1;
  for (size_t at = 0; at < plan.bytes; at += slots_.cell_bytes()) {
    const CollShape chunk = plan.chunk(at, slots_.cell_bytes());
    slots_.begin_pairwise(call);
    for (int target = 0; target < plan.ranks; ++target) {
      if (const size_t size = chunk.length(rank_, target); size > 0 && (target != rank_ || scaled))
        plan.load(plan.in_offset(target) + at, slots_.cell(rank_, target), size);
    }
    slots_.publish(call);
    for (int source = 0; source < plan.ranks; ++source) {
      slots_.await(call, source);
      sources_[source] = slots_.cell(source, rank_);
    }
    const size_t size = chunk.length(0, rank_);
    if (size == 0) continue;
    if (!scaled) sources_[rank_] = plan.in + plan.in_offset(rank_) + at;
    plan.reduce(sources_, {{plan.out + at}}, size);
  }
}

// The same without a reduction. A cell that is read in one step is this rank's to fill for the
// next, so one pass does both.
void MemoryRoute::pairwise_copy(const Call& call, const Plan& plan) {
  const size_t chunk_bytes = slots_.cell_bytes();
  const auto input_for = [&](int target, size_t at) -> std::span<const std::byte> {
    const size_t size = Range::clip(plan.length(rank_, target), at, chunk_bytes);
    return {size > 0 ? plan.in + plan.in_offset(target) + at : nullptr, size};
  };
  const auto output_from = [&](int source, size_t at) -> std::span<std::byte> {
    const size_t size = Range::clip(plan.length(source, rank_), at, chunk_bytes);
    return {size > 0 ? plan.out + plan.out_offset(source) + at : nullptr, size};
  };
  for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
    slots_.begin_pairwise(call);
    for (int target = 0; target < plan.ranks && at == 0; ++target) {
      const auto input = input_for(target, 0);
      if (target != rank_) copy_bytes(slots_.cell(rank_, target), input.data(), input.size());
    }
    slots_.publish(call);
    if (const auto own = output_from(rank_, at); own.data() != input_for(rank_, at).data())
      copy_bytes(own.data(), input_for(rank_, at).data(), own.size());
    for (int step = 1; step < plan.ranks; ++step) {
      const int peer = (rank_ + step) % plan.ranks;
      slots_.await(call, peer);
      drain_and_refill(slots_.cell(peer, rank_), output_from(peer, at),
                       input_for(peer, at + chunk_bytes));
    }
  }
}

// Two steps for each chunk. In the first, each rank copies its input to its reduce buffer. In the
// second, the owner of each shard reads that shard from all reduce buffers and overwrites it there
// with the sum. So a cache line carries data both when it moves to the owner's core and when it
// moves back.
template <class Spans>
void MemoryRoute::two_shot(const Call& call, const Plan& plan, const Spans& spans) {
  const bool scaled = plan.factor != 1;
  for (size_t at = 0; at < plan.bytes; at += slots_.slot_bytes()) {
    const Range chunk{at, Range::clip(plan.bytes, at, slots_.slot_bytes())};
    const Range own = chunk.shard(rank_, plan.ranks, kCacheLine);
    const size_t end = own.begin + own.size;
    const auto place_of = [&](const Span& span, int rank) {
      return slots_.reduce_buffer(rank) + (span.begin - at);
    };

    slots_.begin(call, 0);
    const auto load = [&](const Span& span) {
      plan.load_from(span.in, place_of(span, rank_), span.size);
    };
    spans.for_each({at, (scaled ? end : own.begin) - at}, load);
    spans.for_each({end, at + chunk.size - end}, load);
    slots_.publish(call);
    for (int rank = 0; rank < plan.ranks; ++rank) slots_.await(call, rank);

    slots_.begin(call, 0);
    spans.for_each(own, [&](const Span& span) {
      size_t sinks = 0;
      for (int rank = 0; rank < plan.ranks; ++rank) {
        std::byte* shard = place_of(span, rank);
        sources_[rank] = rank == rank_ && !scaled ? span.in : shard;
        if (plan.is_target(rank)) sinks_[sinks++] = rank == rank_ ? span.out : shard;
      }
      plan.reduce(sources_, std::span(sinks_).first(sinks), span.size);
    });
    slots_.publish(call);
    for (int step = 1; step < plan.ranks; ++step) {
      const int source = (rank_ + step) % plan.ranks;
      slots_.await(call, source);
      if (!plan.is_target(rank_)) continue;
      spans.for_each(chunk.shard(source, plan.ranks, kCacheLine), [&](const Span& span) {
        copy_bytes(span.out, place_of(span, rank_), span.size);
      });
    }
  }
}

// Only the two ranks of a pair know their count, so each cell starts with a header.
void MemoryRoute::alltoallv(const Call& call, const Plan& plan) {
  struct Header {
    size_t bytes;    // For this target.
    size_t longest;  // Of the source's parts, so that all take the same number of steps.
  };
  const size_t chunk_bytes = slots_.cell_bytes() - sizeof(Header);
  size_t longest = plan.bytes;
  for (size_t at = 0; at == 0 || at < longest; at += chunk_bytes) {
    slots_.begin_pairwise(call);
    for (int target = 0; target < plan.ranks; ++target) {
      const Header header{plan.part(target).size, plan.bytes};
      std::byte* cell = slots_.cell(rank_, target);
      std::memcpy(cell, &header, sizeof header);
      if (const size_t size = Range::clip(header.bytes, at, chunk_bytes);
          size > 0 && target != rank_)
        plan.load(plan.in_offset(target) + at, cell + sizeof header, size);
    }
    slots_.publish(call);
    for (int step = 0; step < plan.ranks; ++step) {
      const int source = (rank_ + step) % plan.ranks;
      slots_.await(call, source);
      const std::byte* from = slots_.cell(source, rank_);
      Header header{};
      std::memcpy(&header, from, sizeof header);
      const auto [place, expected] = plan.out_part(source);
      if (header.bytes != expected)
        throw unpaired_counts(call, source, header.bytes, rank_, expected);
      longest = std::max(longest, header.longest);
      const size_t size = Range::clip(expected, at, chunk_bytes);
      if (size == 0 || (source == rank_ && plan.omits_own)) continue;
      std::byte* to = plan.out + place + at;
      if (source == rank_)
        plan.load(plan.in_offset(rank_) + at, to, size);
      else
        copy_bytes(to, from + sizeof header, size);
    }
  }
}

// Registered memory: one step to say where the buffers are, and one to say that the work is done.
// Returns false, on all ranks, if the call has to go through the slots after all.
//
// In an allreduce each rank writes to the others' outputs. A process that is stopped in the middle
// would go on writing when it resumes, perhaps after this rank has thrown. So a rank that fails
// maps new pages under its output. That is only safe for pages that hold nothing else, so the
// results for the partial pages at both ends go through the slots.
bool MemoryRoute::zero_copy(const Call& call, const Plan& plan) {
  const bool writes_to_peers = plan.is_allreduce();
  // Threads are never stopped one by one, and a buffer of the program's may be freed after an
  // error.
  const bool waits_for_accessors =
      plan.whole.in_region->among_threads || plan.whole.out_region->among_threads;
  const bool may_need_new_pages = writes_to_peers && !waits_for_accessors;
  try {
    const std::optional<PartialPages> partial_pages =
        locate_buffers(call, plan, may_need_new_pages);
    if (!partial_pages) return false;
    std::byte* slot =
        slots_.begin(call, std::max(partial_pages->head.size, partial_pages->tail.size));
    if (slots_.begin_access()) {
      writes_to_peers ? zero_copy_allreduce(plan, *partial_pages, slot) : zero_copy_read(plan);
      slots_.publish(call);
    }
    slots_.end_access();
    for (int peer = 0; peer < plan.ranks; ++peer) slots_.await(call, peer);
    // A rank that has failed may have reused its input before this one read it.
    for (Waiter waiter(slots_.health(), call); slots_.was_revoked();)
      std::this_thread::sleep_for(waiter.pause(-1));
    std::copy_n(slots_.await(call, 0), partial_pages->head.size,
                plan.out + partial_pages->head.begin);
    std::copy_n(slots_.await(call, plan.ranks - 1), partial_pages->tail.size,
                plan.out + partial_pages->tail.begin);
    return true;
  } catch (...) {
    slots_.health().fail(current_error());
    const Clock::duration time_limit = waits_for_accessors ? kMaxTimeout : kTimeToEndAccess;
    if (!slots_.revoke_access(time_limit) && may_need_new_pages)
      replace_pages(plan.out, plan.bytes);
    throw;
  }
}

std::optional<MemoryRoute::PartialPages> MemoryRoute::locate_buffers(const Call& call,
                                                                     const Plan& plan,
                                                                     bool spares_partial_pages) {
  struct Offsets {
    ptrdiff_t in;
    ptrdiff_t out;
    bool scaled;
  };
  Offsets place{plan.in - plan.whole.in_region->data, plan.out - plan.whole.out_region->data,
                plan.factor != 1};
  std::memcpy(slots_.begin(call, sizeof place), &place, sizeof place);
  slots_.publish(call);

  bool scaled = false;
  size_t head = 0;
  size_t tail = 0;
  for (int peer = 0; peer < plan.ranks; ++peer) {
    std::memcpy(&place, slots_.await(call, peer), sizeof place);
    sources_[peer] = plan.whole.in_region->peer_data[peer] + place.in;
    sinks_[peer] = plan.whole.out_region->peer_data[peer] + place.out;
    scaled |= place.scaled;
    // A region starts at a page.
    head = std::max(head, -static_cast<size_t>(place.out) & (page_bytes_ - 1));
    tail = std::max(tail, (place.out + plan.bytes) & (page_bytes_ - 1));
  }
  if (!spares_partial_pages) head = tail = 0;
  // With little else left, the slots are the quicker way for all of it.
  if (scaled || 2 * (head + tail) > plan.bytes || std::max(head, tail) > slots_.slot_bytes())
    return std::nullopt;
  return PartialPages{{0, head}, {plan.bytes - tail, tail}};
}

// Each rank reduces one shard into every output. The first and the last rank also reduce the
// partial pages, into their slots.
void MemoryRoute::zero_copy_allreduce(const Plan& plan, const PartialPages& partial_pages,
                                      std::byte* slot) {
  size_t at = 0;
  const auto move_sources_to = [&](size_t offset) {
    for (auto& source : sources_) source += static_cast<ptrdiff_t>(offset - at);
    at = offset;
  };
  if (const Range end = rank_ == 0 ? partial_pages.head : partial_pages.tail;
      end.size > 0 && (rank_ == 0 || rank_ == plan.ranks - 1)) {
    move_sources_to(end.begin);
    plan.reduce(sources_, {{slot}}, end.size);
  }
  const Range shard =
      Range{partial_pages.head.size, partial_pages.tail.begin - partial_pages.head.size}.shard(
          rank_, plan.ranks, kCacheLine);
  move_sources_to(shard.begin);
  for (auto& sink : sinks_) sink += shard.begin;
  plan.reduce(sources_, sinks_, shard.size);
}

// Each rank writes its own output alone.
void MemoryRoute::zero_copy_read(const Plan& plan) {
  if (plan.reduces()) {
    const Range part = plan.part(rank_);
    for (auto& source : sources_) source += part.begin;
    return plan.reduce(sources_, {{plan.out}}, part.size);
  }
  for (int step = 0; step < plan.ranks; ++step) {
    const int source = (rank_ + step) % plan.ranks;
    const std::byte* from = sources_[source] + plan.in_offset(rank_);
    std::byte* to = plan.out + plan.out_offset(source);
    if (plan.is_source(source) && to != from) copy_bytes(to, from, plan.length(source, rank_));
  }
}

}  // namespace tutti
