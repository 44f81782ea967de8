#include "cuda/replicas.h"

#include <algorithm>
#include <numeric>

#include <tutti/cuda/allocator.h>
#include <tutti/cuda/grid.h>

#include "collective/routes/multi_buffer.h"
#include "core/test_hooks.h"
#include "cuda/kernels/local.h"

namespace tutti::cuda {
namespace {

bool contains(std::span<const size_t> list, size_t replica) {
  return std::find(list.begin(), list.end(), replica) != list.end();
}

}  // namespace

size_t Replicas::lead_of(std::span<const ReplicaStream> replica_streams, int primary_device) {
  const auto found =
      std::find_if(replica_streams.begin(), replica_streams.end(),
                   [&](const ReplicaStream& one) { return one.device == primary_device; });
  return found == replica_streams.end() ? 0 : found - replica_streams.begin();
}

void Replicas::join() {
  for (const DeviceStream& one : distinct_)
    queue_.order(one, {replica_streams_[lead_].device, streams_[lead_]});
}

void Replicas::fork() {
  for (const DeviceStream& one : distinct_)
    queue_.order({replica_streams_[lead_].device, streams_[lead_]}, one);
}

LocalNccl* Replicas::local_nccl(const Plan& plan) {
  const bool wanted =
      device_setup_.kind == RouteKind::nccl || host_comm_.settings().route == RouteKind::nccl;
  if (!wanted || replica_streams_.size() < 2 ||
      (plan.reduces() && !LocalNccl::can_reduce(plan.reduction)))
    return nullptr;
  std::vector<int> devices;
  for (const ReplicaStream& replica_stream : replica_streams_) {
    if (std::count(devices.begin(), devices.end(), replica_stream.device) > 0 &&
        !test_hooks.replicas_on_distinct_gpus)
      return nullptr;
    devices.push_back(replica_stream.device);
  }
  const auto [entry, is_new] = cliques_.try_emplace(devices);
  if (is_new) entry->second = LocalNccl::make(devices, host_comm_.log());
  return entry->second.get();
}

void Replicas::enqueue(const Call& call, const Plan& plan,
                       std::span<const ReplicaStream> replica_streams, const StreamOp& stream_op) {
  replica_streams_ = replica_streams;
  lead_ = lead_of(replica_streams, device_setup_.primary_device());
  streams_.clear();
  distinct_.clear();
  for (const ReplicaStream& one : replica_streams) {
    const DeviceScope scope(one.device);
    cudaStream_t stream =
        streams_.size() == lead_ ? stream_op.stream : queue_.resolve(one.device, one.stream);
    streams_.push_back(stream);
    if (const DeviceStream placed{one.device, stream};
        std::count(distinct_.begin(), distinct_.end(), placed) == 0)
      distinct_.push_back(placed);
  }
  all_.resize(replica_streams.size());
  std::iota(all_.begin(), all_.end(), 0);
  // Only `staged` sends by NIC.
  nic_replicas_.assign(1, lead_);
  for (size_t nic = 1; nic < device_setup_.nic_gpus.size() && device_setup_.any_device_ok; ++nic) {
    nic_replicas_.push_back(lead_of(replica_streams, device_setup_.nic_gpus[nic]));
  }

  const bool alone = host_comm_.size() == 1;
  const bool is_source = plan.is_source(host_comm_.rank());
  const size_t root = plan.whole.root_buffer;
  const std::span<const size_t> sources =
      plan.reduces() ? std::span<const size_t>(all_) : std::span(&root, 1);
  std::byte* lead = plan.whole.buffers[lead_].data;
  LocalNccl* nccl = local_nccl(plan);
  plan.log_dispatch(call, nccl != nullptr
                              ? Dispatch{name(RouteKind::nccl), "replicas"}
                              : Dispatch{kLocalRoute, "replicas", "local_reduce",
                                         blocks_for(plan.bytes, kMinBlockBytes, blocks_)});
  join();
  if (alone && nccl == nullptr && plan.factor == 1) {
    reduce(plan, sources, all_, plan.reduction, stream_op);
  } else {
    outgoing_.clear();
    const Reduction own = plan.reduction.partial(static_cast<uint32_t>(replica_streams.size()));
    if (nccl != nullptr && plan.reduces()) {
      fork();
      nccl->reduce(plan, streams_, static_cast<int>(lead_));
    } else if (is_source) {
      reduce(plan, sources, nic_replicas_, own, stream_op.without_completion());
      for (const size_t nic_gpu : nic_replicas_) outgoing_.push_back(plan.whole.buffers[nic_gpu]);
    }
    Plan across_ranks = in_place_on(plan, lead, plan.bytes);
    across_ranks.whole.buffers = outgoing_;
    across_ranks.reduction = plan.reduction.after(own);
    if (alone)
      queue_adjusted_copy(lead, lead, plan.bytes, across_ranks.reduction, plan.factor, blocks_,
                          stream_op.stream);
    else
      device_setup_.route->enqueue(call, across_ranks, stream_op.without_completion());
    if (nccl != nullptr) {
      fork();
      nccl->broadcast(plan, streams_, static_cast<int>(lead_));
      join();
      stream_op.signal_completion();
    } else {
      reduce(plan, {&lead_, 1}, all_, {}, stream_op);
    }
  }
  fork();
}

bool Replicas::reaches(size_t replica, const std::byte* data) const {
  const int device = replica_streams_[replica].device;
  const int lead = replica_streams_[lead_].device;
  if (test_hooks.without_peer_access) return replica == lead_;
  if (device == lead) return true;
  // Peer access does not cover pools and virtual mappings, so ask about this very pointer.
  cudaPointerAttributes attributes{};
  return enable_peer_access(lead, device) &&
         StatusTraits<cudaError_t>::ok(cudaPointerGetAttributes(&attributes, data)) &&
         attributes.devicePointer == data;
}

void Replicas::reduce(const Plan& plan, std::span<const size_t> sources,
                      std::span<const size_t> sinks, const Reduction& reduction,
                      const StreamOp& stream_op) {
  unreachable_.clear();
  addresses_.clear();
  for (const size_t i : all_) {
    addresses_.push_back(plan.whole.buffers[i].data);
    if ((contains(sources, i) || contains(sinks, i)) && !reaches(i, addresses_[i]))
      unreachable_.push_back(i);
  }
  if (unreachable_.empty())
    return reduce_reachable(sources, sinks, plan.bytes, reduction, stream_op);

  // Buffers that the kernel cannot reach go by copies, a chunk at a time.
  cudaStream_t stream = streams_[lead_];
  const size_t room =
      std::min(thresholds.replica_copy_bytes, host_comm_.settings().max_scratch_bytes / 4);
  const size_t chunk_bytes = std::min(CollShape::chunk_bytes_for(room, unreachable_.size()),
                                      round_up(plan.bytes, CollShape::kAlignment));
  const auto copies = allocate_temporary<std::byte>(chunk_bytes * unreachable_.size(),
                                                    replica_streams_[lead_].device, stream);
  for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
    const size_t size = Range::clip(plan.bytes, at, chunk_bytes);
    for (const size_t i : all_) addresses_[i] = plan.whole.buffers[i].data + at;
    std::byte* next = copies.get();
    for (const size_t i : unreachable_) {
      if (contains(sources, i)) queue_copy(next, addresses_[i], size, stream);
      addresses_[i] = std::exchange(next, next + chunk_bytes);
    }
    reduce_reachable(sources, sinks, size, reduction, stream_op.without_completion());
    for (const size_t i : unreachable_) {
      if (contains(sinks, i))
        queue_copy(plan.whole.buffers[i].data + at, addresses_[i], size, stream);
    }
  }
  stream_op.signal_completion();
}

// One launch, unless there are more buffers than a launch takes: then the first source gathers the
// others' sum, and is copied to the further sinks.
void Replicas::reduce_reachable(std::span<const size_t> sources, std::span<const size_t> sinks,
                                size_t bytes, const Reduction& reduction, StreamOp stream_op) {
  constexpr size_t kMax = LocalReduceArgs::kMaxBuffers / 2;
  if (reduction.averages_floats() && sources.size() > kMax) {
    // A running sum could overflow, so each launch leaves a partial average in its first source.
    std::vector<size_t> firsts;
    for (size_t at = 0; at < sources.size(); at += kMax) {
      const auto some = sources.subspan(at, std::min(kMax, sources.size() - at));
      reduce_reachable(some, some.first(1), bytes, reduction.partial(kMax),
                       stream_op.without_completion());
      firsts.push_back(some[0]);
    }
    return reduce_reachable(firsts, sinks, bytes, reduction.after(reduction.partial(kMax)),
                            stream_op);
  }
  const size_t first = sources[0];
  sources = sources.subspan(1);
  Reduction last = reduction;
  while (!sinks.empty()) {
    LocalReduceArgs args{{addresses_[first]}, 1, kMax, 0, bytes, {reduction.type, reduction.op}, 1};
    for (; !sources.empty() && args.sources < static_cast<int>(kMax); sources = sources.subspan(1))
      args.buffers[args.sources++] = addresses_[sources[0]];
    if (sources.empty()) std::swap(args.reduction, last);
    const bool changes = args.sources > 1 || args.reduction.divisor != 1;
    if (changes && (!sources.empty() || sinks.size() >= kMax || contains(sinks, first)))
      args.buffers[kMax + args.sinks++] = addresses_[first];
    for (; sources.empty() && !sinks.empty() && args.sinks < static_cast<int>(kMax);
         sinks = sinks.subspan(1)) {
      if (sinks[0] != first) args.buffers[kMax + args.sinks++] = addresses_[sinks[0]];
    }
    if (args.sinks == 0) continue;
    // CUDA may run a graph's replays at once, or after the lease has ended.
    args.grid_state = stream_op.is_captured ? -1 : grid_state_.index();
    args.is_long = is_long(bytes);
    args.status = stream_op.status;
    if (args.grid_state >= 0 && sinks.empty())
      args.completion_id = std::exchange(stream_op.completion_id, 0);
    launch_local_reduce(args, blocks_for(bytes, kMinBlockBytes, blocks_), stream_op.stream);
  }
  stream_op.signal_completion();
}

}  // namespace tutti::cuda
