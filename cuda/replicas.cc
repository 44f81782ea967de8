#include "cuda/replicas.h"

#include <algorithm>
#include <numeric>

#include <tutti/cuda/allocator.h>
#include <tutti/cuda/grid.h>

#include "collective/routes/multi_buffer.h"
#include "core/thresholds.h"

namespace tutti::cuda {
namespace {

bool contains(std::span<const size_t> list, size_t replica) {
  return std::find(list.begin(), list.end(), replica) != list.end();
}

}  // namespace

size_t Replicas::lead_of(std::span<const Placement> placements, int home) {
  const auto found = std::find_if(placements.begin(), placements.end(),
                                  [&](const Placement& one) { return one.device == home; });
  return found == placements.end() ? 0 : found - placements.begin();
}

void Replicas::join() {
  for (const DeviceStream& one : distinct_)
    lane_.order(one, {placements_[lead_].device, streams_[lead_]});
}

void Replicas::fork() {
  for (const DeviceStream& one : distinct_)
    lane_.order({placements_[lead_].device, streams_[lead_]}, one);
}

LocalNccl* Replicas::local_nccl(const Plan& plan) {
  const bool wanted =
      agreement_.kind == RouteKind::nccl || group_.settings().route == RouteKind::nccl;
  if (!wanted || placements_.size() < 2 ||
      (plan.reduces() && !LocalNccl::can_reduce(plan.reduction)))
    return nullptr;
  std::vector<int> devices;
  for (const Placement& placement : placements_) {
    if (std::count(devices.begin(), devices.end(), placement.device) > 0 &&
        !tuning.replicas_on_distinct_gpus)
      return nullptr;
    devices.push_back(placement.device);
  }
  const auto [entry, is_new] = cliques_.try_emplace(devices);
  if (is_new) entry->second = LocalNccl::make(devices, group_.log());
  return entry->second.get();
}

void Replicas::enqueue(const Call& call, const Plan& plan, std::span<const Placement> placements,
                       const Slot& slot) {
  placements_ = placements;
  lead_ = lead_of(placements, agreement_.home());
  streams_.clear();
  distinct_.clear();
  for (const Placement& one : placements) {
    const DeviceScope scope(one.device);
    cudaStream_t stream =
        streams_.size() == lead_ ? slot.stream : lane_.resolve(one.device, one.stream);
    streams_.push_back(stream);
    if (const DeviceStream placed{one.device, stream};
        std::count(distinct_.begin(), distinct_.end(), placed) == 0)
      distinct_.push_back(placed);
  }
  all_.resize(placements.size());
  std::iota(all_.begin(), all_.end(), 0);
  // Only `staged` sends by card.
  exits_.assign(1, lead_);
  for (size_t card = 1; card < agreement_.exits.size() && agreement_.leaves_from_anywhere; ++card) {
    exits_.push_back(lead_of(placements, agreement_.exits[card]));
  }

  const bool alone = group_.size() == 1;
  const bool gives = plan.is_source(group_.rank());
  const size_t root = plan.root_piece;
  const std::span<const size_t> sources =
      plan.reduces() ? std::span<const size_t>(all_) : std::span(&root, 1);
  std::byte* lead = plan.pieces[lead_].data;
  LocalNccl* nccl = local_nccl(plan);
  join();
  if (alone && nccl == nullptr && plan.factor == 1) {
    fold(plan, sources, all_, plan.reduction, slot);
  } else {
    outgoing_.clear();
    const Reduction own = plan.reduction.partial(static_cast<uint32_t>(placements.size()));
    if (nccl != nullptr && plan.reduces()) {
      fork();
      nccl->reduce(plan, streams_, static_cast<int>(lead_));
    } else if (gives) {
      fold(plan, sources, exits_, own, slot.without_ticket());
      for (const size_t exit : exits_) outgoing_.push_back(plan.pieces[exit]);
    }
    Plan between = in_place_on(plan, lead, plan.bytes);
    between.pieces = outgoing_;
    between.reduction = plan.reduction.after(own);
    if (alone)
      queue_adjusted_copy(lead, lead, plan.bytes, between.reduction, plan.factor, blocks_,
                          slot.stream);
    else
      agreement_.route->enqueue(call, between, slot.without_ticket());
    if (nccl != nullptr) {
      fork();
      nccl->broadcast(plan, streams_, static_cast<int>(lead_));
      join();
      slot.finish();
    } else {
      fold(plan, {&lead_, 1}, all_, {}, slot);
    }
  }
  fork();
}

bool Replicas::reaches(size_t replica, const std::byte* data) const {
  const int device = placements_[replica].device;
  const int lead = placements_[lead_].device;
  if (tuning.without_peer_access) return replica == lead_;
  if (device == lead) return true;
  // Peer access does not cover pools and virtual mappings, so ask about this very pointer.
  cudaPointerAttributes attributes{};
  return enable_peer_access(lead, device) &&
         StatusTraits<cudaError_t>::ok(cudaPointerGetAttributes(&attributes, data)) &&
         attributes.devicePointer == data;
}

void Replicas::fold(const Plan& plan, std::span<const size_t> sources,
                    std::span<const size_t> sinks, const Reduction& reduction, const Slot& slot) {
  distant_.clear();
  addresses_.clear();
  for (const size_t i : all_) {
    addresses_.push_back(plan.pieces[i].data);
    if ((contains(sources, i) || contains(sinks, i)) && !reaches(i, addresses_[i]))
      distant_.push_back(i);
  }
  if (distant_.empty()) return fold_reachable(sources, sinks, plan.bytes, reduction, slot);

  // Buffers that the kernel cannot reach go by copies, a piece at a time.
  cudaStream_t stream = streams_[lead_];
  const size_t room = std::min(4 * tuning.staged_bytes, group_.settings().max_scratch_bytes / 4);
  const size_t piece = std::min(Geometry::piece_for(room, distant_.size()),
                                round_up(plan.bytes, Geometry::kAlignment));
  const auto copies =
      allocate_temporary<std::byte>(piece * distant_.size(), placements_[lead_].device, stream);
  for (size_t at = 0; at < plan.bytes; at += piece) {
    const size_t size = Range::clip(plan.bytes, at, piece);
    for (const size_t i : all_) addresses_[i] = plan.pieces[i].data + at;
    std::byte* next = copies.get();
    for (const size_t i : distant_) {
      if (contains(sources, i)) queue_copy(next, addresses_[i], size, stream);
      addresses_[i] = std::exchange(next, next + piece);
    }
    fold_reachable(sources, sinks, size, reduction, slot.without_ticket());
    for (const size_t i : distant_) {
      if (contains(sinks, i)) queue_copy(plan.pieces[i].data + at, addresses_[i], size, stream);
    }
  }
  slot.finish();
}

// One launch, unless there are more buffers than a launch takes: then the first source gathers the
// others' sum, and is copied to the further sinks.
void Replicas::fold_reachable(std::span<const size_t> sources, std::span<const size_t> sinks,
                              size_t bytes, const Reduction& reduction, Slot slot) {
  constexpr size_t kMost = LocalFold::kMostBuffers / 2;
  if (reduction.averages_floats() && sources.size() > kMost) {
    // A running sum could overflow, so each launch leaves a partial average in its first source.
    std::vector<size_t> firsts;
    for (size_t at = 0; at < sources.size(); at += kMost) {
      const auto some = sources.subspan(at, std::min(kMost, sources.size() - at));
      fold_reachable(some, some.first(1), bytes, reduction.partial(kMost), slot.without_ticket());
      firsts.push_back(some[0]);
    }
    return fold_reachable(firsts, sinks, bytes, reduction.after(reduction.partial(kMost)), slot);
  }
  const size_t first = sources[0];
  sources = sources.subspan(1);
  Reduction last = reduction;
  while (!sinks.empty()) {
    LocalFold fold{{addresses_[first]}, 1, kMost, 0, bytes, {reduction.type, reduction.op}, 1};
    for (; !sources.empty() && fold.sources < static_cast<int>(kMost); sources = sources.subspan(1))
      fold.buffers[fold.sources++] = addresses_[sources[0]];
    if (sources.empty()) std::swap(fold.reduction, last);
    const bool changes = fold.sources > 1 || fold.reduction.divisor != 1;
    if (changes && (!sources.empty() || sinks.size() >= kMost || contains(sinks, first)))
      fold.buffers[kMost + fold.sinks++] = addresses_[first];
    for (; sources.empty() && !sinks.empty() && fold.sinks < static_cast<int>(kMost);
         sinks = sinks.subspan(1)) {
      if (sinks[0] != first) fold.buffers[kMost + fold.sinks++] = addresses_[sinks[0]];
    }
    if (fold.sinks == 0) continue;
    // CUDA may run a graph's replays at once, or after the lease has ended.
    fold.tally = lane_.is_capturing() ? -1 : tally_.index();
    fold.is_long = is_long(bytes);
    fold.status = slot.status;
    if (fold.tally >= 0 && sinks.empty()) fold.ticket = std::exchange(slot.ticket, 0);
    launch_fold(fold, blocks_for(bytes, kTileBytes, blocks_), slot.stream);
  }
  slot.finish();
}

}  // namespace tutti::cuda
