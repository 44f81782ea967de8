#include "cuda/replicas.h"

#include <algorithm>
#include <numeric>

#include <tutti/cuda/grid.h>

#include "collective/routes/multi_buffer.h"
#include "core/test_hooks.h"
#include "cuda/kernels/local.h"
#include "cuda/kernels/norm.h"
#include "cuda/kernels/relay.h"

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

bool Replicas::Step::involves(size_t replica) const {
  return contains(sources, replica) || contains(sinks, replica);
}

void Replicas::prepare(std::span<const int> devices) {
  for (const int device : devices) {
    if (std::count(prepared_.begin(), prepared_.end(), device) > 0) continue;
    const DeviceScope scope(device);
    const RelaxedCapture relaxed;
    load_local_kernels();
    load_local_norm_kernel();
    load_relay_kernel();
    for (const int other : prepared_) {
      peer_access_[{other, device}] = enable_peer_access(other, device);
      if (!(peer_access_[{device, other}] = enable_peer_access(device, other))) pin_bounce_buffer();
    }
    prepared_.push_back(device);
  }
}

void Replicas::pin_bounce_buffer() {
  const RelaxedCapture relaxed;
  if (!bounce_buffer_) bounce_buffer_.emplace(Mapping(thresholds.replica_copy_bytes));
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
  first_on_gpu_.clear();
  for (const ReplicaStream& one : replica_streams) {
    const DeviceScope scope(one.device);
    prepare({&one.device, 1});
    if (lead_of(replica_streams, one.device) == streams_.size())
      first_on_gpu_.push_back(streams_.size());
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

  try {
    queue_steps(call, plan, stream_op);
  } catch (...) {
    join();  // The call must not count as done while another stream still works on it.
    throw;
  }
}

void Replicas::queue_steps(const Call& call, const Plan& plan, const StreamOp& stream_op) {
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
    reduce(plan, {sources, all_, plan.reduction}, stream_op);
  } else {
    outgoing_.clear();
    const Reduction own = plan.reduction.partial(static_cast<uint32_t>(all_.size()));
    if (nccl != nullptr && plan.reduces()) {
      fork();
      nccl->reduce(plan, streams_, static_cast<int>(lead_));
    } else if (is_source) {
      reduce(plan, {sources, nic_replicas_, own}, stream_op.without_completion());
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
      reduce(plan, {{&lead_, 1}, all_, {}}, stream_op);
    }
  }
  fork();
}

// `device` must be current.
bool Replicas::reaches(int device, size_t replica, const std::byte* data) const {
  const int owner = replica_streams_[replica].device;
  if (owner == device) return true;
  // Peer access does not cover pools and virtual mappings, so ask about this very pointer. CUDA
  // documents `devicePointer` as null for memory that the current device cannot access.
  cudaPointerAttributes attributes{};
  return peer_access_.at({device, owner}) &&
         StatusTraits<cudaError_t>::ok(cudaPointerGetAttributes(&attributes, data)) &&
         attributes.devicePointer == data;
}

bool Replicas::can_shard(const Plan& plan, const Step& step) const {
  if (first_on_gpu_.size() < 3 || plan.bytes < thresholds.replica_shard_bytes) return false;
  return std::all_of(first_on_gpu_.begin(), first_on_gpu_.end(), [&](size_t worker) {
    const int device = replica_streams_[worker].device;
    const DeviceScope scope(device);
    return std::all_of(all_.begin(), all_.end(), [&](size_t i) {
      return !step.involves(i) || reaches(device, i, plan.whole.buffers[i].data);
    });
  });
}

void Replicas::reduce(const Plan& plan, const Step& step, const StreamOp& stream_op) {
  unreachable_.clear();
  addresses_.clear();
  for (const size_t i : all_) {
    addresses_.push_back(plan.whole.buffers[i].data);
    if (step.involves(i) && !reaches(replica_streams_[lead_].device, i, addresses_[i]))
      unreachable_.push_back(i);
  }
  if (!unreachable_.empty()) return reduce_through_host(plan, step, stream_op);
  if (can_shard(plan, step)) return reduce_in_shards(plan, step, stream_op);
  // CUDA may run a graph's replays at once, or after the lease has ended.
  launch(step, plan.bytes, stream_op, stream_op.is_captured() ? -1 : grid_state_.index());
}

// Each GPU works on one shard of all replicas, so that every link carries an equal part. The GPU of
// a lone source or sink takes none, since all bytes cross its link once already.
void Replicas::reduce_in_shards(const Plan& plan, const Step& step, const StreamOp& stream_op) {
  const auto lone = step.sources.size() == 1 ? step.sources : step.sinks;
  const int spared = lone.size() == 1 ? replica_streams_[lone[0]].device : -1;
  const size_t shards = first_on_gpu_.size() - (spared >= 0 ? 1 : 0);
  fork();
  for (size_t index = 0; const size_t worker : first_on_gpu_) {
    if (replica_streams_[worker].device == spared) continue;
    const Range shard = Range{0, plan.bytes}.shard(index++, shards, kGpuCacheLine);
    for (const size_t i : all_) addresses_[i] = plan.whole.buffers[i].data + shard.begin;
    const DeviceScope scope(replica_streams_[worker].device);
    launch(step, shard.size, {streams_[worker], stream_op.status, 0}, -1);
  }
  join();
  stream_op.signal_completion();
}

// Buffers that the lead's kernel cannot reach pass through pinned memory, a chunk at a time. Each
// is copied by its own GPU: a copy between GPUs without peer access fails for memory from a pool,
// and cudaMemcpyPeerAsync, which would work, may not be captured.
void Replicas::reduce_through_host(const Plan& plan, const Step& step, const StreamOp& stream_op) {
  pin_bounce_buffer();
  const size_t chunk_bytes =
      CollShape::chunk_bytes_for(thresholds.replica_copy_bytes, unreachable_.size());
  fork();
  for (size_t at = 0; at < plan.bytes; at += chunk_bytes) {
    const size_t size = Range::clip(plan.bytes, at, chunk_bytes);
    for (const size_t i : all_) addresses_[i] = plan.whole.buffers[i].data + at;
    for (size_t slot = 0; const size_t i : unreachable_)
      addresses_[i] = bounce_buffer_->get() + slot++ * chunk_bytes;
    const auto copy_each = [&](std::span<const size_t> replicas, bool to_host) {
      for (const size_t i : unreachable_) {
        if (!contains(replicas, i)) continue;
        const DeviceScope scope(replica_streams_[i].device);
        std::byte* own = plan.whole.buffers[i].data + at;
        queue_copy(to_host ? addresses_[i] : own, to_host ? own : addresses_[i], size, streams_[i]);
      }
    };
    copy_each(step.sources, true);
    join();
    launch(step, size, stream_op.without_completion(), -1);
    fork();
    copy_each(step.sinks, false);
  }
  join();
  stream_op.signal_completion();
}

// One launch, unless there are more buffers than a launch takes: then the first source gathers the
// others' sum, and is copied to the further sinks.
void Replicas::launch(Step step, size_t bytes, StreamOp stream_op, int grid_state) {
  auto& [sources, sinks, reduction] = step;
  constexpr size_t kMax = LocalReduceArgs::kMaxBuffers / 2;
  if (reduction.averages_floats() && sources.size() > kMax) {
    // A running sum could overflow, so each launch leaves a partial average in its first source.
    std::vector<size_t> firsts;
    for (size_t at = 0; at < sources.size(); at += kMax) {
      const auto some = sources.subspan(at, std::min(kMax, sources.size() - at));
      launch({some, some.first(1), reduction.partial(kMax)}, bytes, stream_op.without_completion(),
             grid_state);
      firsts.push_back(some[0]);
    }
    return launch({firsts, sinks, reduction.after(reduction.partial(kMax))}, bytes, stream_op,
                  grid_state);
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
    args.grid_state = grid_state;
    args.is_long = is_long(bytes);
    args.status = stream_op.status;
    if (args.grid_state >= 0 && sinks.empty())
      args.completion_id = std::exchange(stream_op.completion_id, 0);
    launch_local_reduce(args, blocks_for(bytes, kMinBlockBytes, blocks_), stream_op.stream);
  }
  stream_op.signal_completion();
}

}  // namespace tutti::cuda
