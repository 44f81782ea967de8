#include "collective/routes/stripe.h"

#include <algorithm>

#include "collective/schedules/cost_model.h"

namespace tutti {

std::byte* Stripe::scratch(size_t bytes) {
  if (scratch_.size() < bytes) scratch_.resize(bytes);
  return scratch_.data();
}

void Stripe::run(const Call& call, const Plan& plan) {
  if (plan.is_alltoall()) return alltoall(call, plan);
  if (plan.is_compressed()) {
    plan.log_dispatch(call, {name(RouteKind::network), compressed_name(plan.compression)});
    return compressed_.run(call, plan, plan.team.index_or(rank_));
  }
  const AlgorithmChoice choice = choose_algorithm(
      plan, settings_, settings_.reproducible || plan.function != nullptr, plan.algorithm);
  plan.log_dispatch(call, {name(RouteKind::network), name(choice.algorithm)});
  if (plan.reduces() || !plan.has_parts()) return reduce_or_broadcast(call, plan, choice);

  // Allgather, gather and scatter need no scratch: each part goes straight to its place.
  const int rank = plan.team.index_or(rank_);
  const size_t own = plan.is_source(rank) && plan.is_target(rank) ? plan.length(rank, rank) : 0;
  if (own > 0) plan.load(plan.in_offset(rank), plan.out + plan.out_offset(rank), own);
  build_schedule(schedule_, choice, plan, rank);
  executor_.run(call, plan, schedule_, {plan.to == Role::all ? plan.out : plan.in, plan.out});
}

void Stripe::reduce_or_broadcast(const Call& call, const Plan& plan,
                                 const AlgorithmChoice& choice) {
  const int rank = plan.team.index_or(rank_);
  const size_t chunk_bytes = chunk_bytes_of(choice, plan);
  // A schedule works on the output where this rank has a whole one.
  const bool on_output = !plan.has_parts() && plan.is_target(rank);
  for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
    const CollShape chunk = plan.chunk(at, chunk_bytes);
    std::byte* work = on_output ? plan.out + at : scratch(plan.in_parts() * chunk.stride);
    Executor::Buffers buffers{plan.in + at, work, plan.has_parts() ? chunk.stride : 0};
    if (plan.factor != 1 || !plan.reduces()) {
      plan.for_each_input(rank, chunk, [&](size_t offset, size_t packed, size_t size, int) {
        plan.load(offset, work + packed, size);
      });
      buffers = {work, work};
    }
    build_schedule(schedule_, choice, chunk, rank);
    executor_.run(call, plan, schedule_, buffers);
    if (on_output) continue;
    plan.for_each_output(rank, chunk, [&](size_t offset, size_t, size_t size, int) {
      copy_bytes(plan.out + offset, work + chunk.in_offset(rank), size);
    });
  }
}

// Goes by chunks, so that a rank can work in place. With uneven counts only the two ranks of a
// pair know their sizes, so the first chunk has a message, if only to say that there is nothing.
void Stripe::alltoall(const Call& call, const Plan& plan) {
  plan.log_dispatch(call, {name(RouteKind::network), name(Algorithm::direct)});
  if (const Range own = plan.out_part(rank_); own.size > 0 && !plan.omits_own)
    plan.load(plan.in_offset(rank_), plan.out + own.begin, own.size);
  const size_t chunk_bytes = chunk_bytes_of({}, plan);
  for (size_t at = 0; at == 0 || at < plan.bytes; at += chunk_bytes) {
    std::byte* copies =
        plan.in == plan.out ? scratch(plan.ranks * std::min(chunk_bytes, plan.bytes)) : nullptr;
    schedule_.clear();
    schedule_.round();
    const auto add = [&](Step::Kind kind, int peer, Range whole) {
      Range range{whole.begin + at, Range::clip(whole.size, at, chunk_bytes)};
      if (range.size == 0 && at > 0) return;
      if (kind == Step::Kind::send && copies != nullptr) {
        const size_t place = peer * std::min(chunk_bytes, plan.bytes);
        plan.load(std::exchange(range.begin, place), copies + place, range.size);
      }
      schedule_.add({kind, false, peer, range, whole.size});
    };
    for (int step = 1; step < plan.ranks; ++step) {
      const int target = (rank_ + step) % plan.ranks;
      const int source = (rank_ + plan.ranks - step) % plan.ranks;
      add(Step::Kind::send, target, plan.part(target));
      add(Step::Kind::receive, source, plan.out_part(source));
    }
    executor_.run(call, plan, schedule_, {copies != nullptr ? copies : plan.in, plan.out});
  }
}

}  // namespace tutti
