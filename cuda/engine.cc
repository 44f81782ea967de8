#include "cuda/engine.h"

#include <algorithm>

#include "collective/routes/multi_buffer.h"
#include "cuda/kernels/local.h"
#include "cuda/p2p/device_p2p.h"
#include "cuda/replicas.h"
#include "cuda/setup/peer_memory.h"

namespace tutti::cuda {
namespace {

class CudaEngine final : public Engine {
 public:
  CudaEngine(HostComm& host_comm, P2pEngine& host_p2p)
      : host_comm_(host_comm), host_p2p_(host_p2p) {}

  void finish() override {
    if (!queue_) return;
    drained_ = queue_->finish();
    resources_->p2p.stop();
  }

  void release_buffers() override {
    if (DeviceQueue* queue = shared_queue_) queue->drain();
  }

  ~CudaEngine() override {
    if (!queue_) return;
    if (!drained_) {
      // The GPU may yet touch this memory, so it is never given back.
      resources_.release()->queue = queue_;
      return;
    }
    resources_.reset();
    queue_->retire();
  }

  void validate(std::optional<int> device, StreamView stream, bool is_p2p) override {
    const bool is_set_up = queue_ && resources_->device_setup;
    device_ = device      ? *device
              : is_set_up ? resources_->device_setup->primary_device()
                          : device_of_stream(stream);
    const DeviceScope scope(device_);
    if (!queue_) {
      const RelaxedCapture relaxed;
      queue_ = std::make_shared<DeviceQueue>(host_comm_, device_);
      resources_ = std::make_unique<Resources>(host_comm_, host_p2p_, *queue_);
      shared_queue_ = queue_.get();
    }
    const bool captured = queue_->validate(device_, stream);
    if (captured && !is_set_up && !is_p2p)
      fail(ErrorCode::unsupported,
           "the first device call sets up the GPUs, and cannot be captured in a graph: call "
           "prepare() first");
    if (is_p2p || !is_set_up || host_comm_.size() == 1) return;

    const DeviceSetup& device_setup = *resources_->device_setup;
    if (captured && device_setup.kind != RouteKind::peer)
      fail(ErrorCode::unsupported, "the {} route cannot be captured in a graph",
           name(device_setup.kind));
    if (device_ != device_setup.primary_device() && !device_setup.any_device_ok) {
      throw_invalid(
          "the buffer is on GPU {}, but this rank reaches the others from GPU {}: use a "
          "communicator for each GPU, or pass a replica on each",
          device_, device_setup.primary_device());
    }
  }

  Work run(const Call& call, const Plan& plan, const Options& options) override {
    return submit(call, options, [&](const StreamOp& stream_op) {
      if (call.collective != Collective::barrier) return enqueue(call, plan, stream_op);
      // Rather on the device: a copy within the host would make this thread wait for the stream.
      const auto& pack_buffer = resources_->device_setup->pack_buffer;
      std::byte* token = pack_buffer ? pack_buffer->data()
                                     : reinterpret_cast<std::byte*>(&stream_op.status->token);
      enqueue(call, in_place_on(plan, token, 1), stream_op);
    });
  }

  Work run_batch(const Call& call, const Plan& plan, const Options& options) override {
    return submit(call, options, [&](const StreamOp& stream_op) {
      const auto& pack_buffer = resources_->device_setup->pack_buffer;
      const bool packs = pack_buffer && device_ == resources_->device_setup->primary_device();
      const Packing limits{packs ? Budget::kPage / 2 : 0, Budget::kPage, PackArgs::kMaxBuffers,
                           CollShape::kAlignment};
      for_each_pack(plan.buffers, limits, [&](std::span<const BufferRef> buffers, size_t bytes) {
        if (buffers.size() == 1)
          return enqueue(call, in_place_on(plan, buffers[0].data, bytes),
                         stream_op.without_completion());
        enqueue_packed(call, in_place_on(plan, pack_buffer->data(), bytes), buffers,
                       stream_op.without_completion());
      });
      stream_op.signal_completion();
    });
  }

  void validate_p2p(std::span<const P2pOp> ops) override { resources_->p2p.validate(ops, device_); }

  Work exchange(std::span<const P2pOp> ops, const Options& options) override {
    const DeviceScope scope(device_);
    const milliseconds timeout = host_comm_.health()->timeout_or_default(options.timeout);
    resources_->p2p.connect(ops, device_, timeout);
    return queue_->submit(device_, options.stream, blocks(options), [&](const StreamOp& stream_op) {
      resources_->p2p.enqueue(ops, device_, timeout, stream_op);
    });
  }

  void validate_replicas(std::span<const ReplicaStream> replica_streams) override {
    if (!queue_ || !resources_->device_setup) {
      std::vector<int> devices(replica_streams.size());
      std::transform(replica_streams.begin(), replica_streams.end(), devices.begin(),
                     [](const ReplicaStream& one) { return one.device; });
      validate_devices(devices);
    }
    const ReplicaStream& lead = replica_streams[Replicas::lead_of(
        replica_streams,
        resources_->device_setup ? resources_->device_setup->primary_device() : nic_gpus_[0])];
    for (const ReplicaStream& one : replica_streams) {
      if (one.stream.is_set() && one.stream.get() == lead.stream.get() && one.device == lead.device)
        continue;
      const DeviceScope scope(one.device);
      queue_->validate(one.device, one.stream);
    }
    validate(lead.device, lead.stream, false);
  }

  Work run_replicas(const Call& call, const Plan& plan,
                    std::span<const ReplicaStream> replica_streams,
                    const Options& options) override {
    const DeviceScope scope(device_);
    set_up(call);
    const bool waits = !options.async &&
                       std::any_of(replica_streams.begin(), replica_streams.end(),
                                   [](const ReplicaStream& one) { return !one.stream.is_set(); });
    const StreamView stream = replica_streams[Replicas::lead_of(replica_streams, device_)].stream;
    return queue_->submit(device_, stream, waits, [&](const StreamOp& stream_op) {
      resources_->replicas->enqueue(call, plan, replica_streams, stream_op);
    });
  }

  void validate_devices(std::span<const int> devices) override {
    for (const int device : devices) require_device(device);
    const bool is_set_up = queue_ && resources_->device_setup;
    if (!is_set_up) nic_gpus_ = find_nic_gpus(host_comm_, {devices.begin(), devices.end()});
    const bool has_primary = std::count(devices.begin(), devices.end(), nic_gpus_[0]) > 0;
    validate(has_primary ? nic_gpus_[0] : devices[0], {}, false);
  }

  void prepare(const Call& call, std::span<const int> devices) override {
    for (const int device : devices) queue_->own_stream(device);
    if (resources_->device_setup) host_comm_.barrier(call);
    set_up(call);
  }

  void allocate(const Call& call, Region& region) override {
    const DeviceScope scope(device_);
    const DeviceSetup& device_setup = set_up(call);
    allocate_region(device_setup.setup(host_comm_, call, *queue_), device_setup.reaches_peers(),
                    region);
  }

  void register_memory(const Call& call, Region& region) override {
    const DeviceScope scope(device_);
    const DeviceSetup& device_setup = set_up(call);
    register_region(device_setup.setup(host_comm_, call, *queue_), device_setup.reaches_peers(),
                    region);
  }

 private:
  // All that the GPU uses while a call runs.
  struct Resources {
    Resources(HostComm& host_comm, P2pEngine& host_p2p, DeviceQueue& queue)
        : p2p(host_comm, host_p2p, queue) {}

    std::shared_ptr<DeviceQueue> queue;  // Only to keep it, once abandoned.
    DeviceP2p p2p;
    std::optional<DeviceSetup> device_setup;
    std::optional<Replicas> replicas;
  };

  static bool blocks(const Options& options) { return !options.stream.is_set() && !options.async; }

  static int device_of_stream(StreamView stream) {
    int device = current_device();
    cudaStream_t handle = stream.get();
    if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
      TUTTI_CHECK(cudaStreamGetDevice(handle, &device));
    return device;
  }

  const DeviceSetup& set_up(const Call& call) {
    if (resources_->device_setup) return *resources_->device_setup;
    if (nic_gpus_.empty() || nic_gpus_[0] != device_)
      nic_gpus_ = find_nic_gpus(host_comm_, {device_});
    const DeviceSetup& device_setup =
        resources_->device_setup.emplace(host_comm_, call, *queue_, nic_gpus_);
    resources_->replicas.emplace(host_comm_, *queue_, device_setup);
    blocks_ = max_blocks_for(device_, host_comm_.settings(), 2);
    return device_setup;
  }

  template <class Enqueue>
  Work submit(const Call& call, const Options& options, Enqueue enqueue) {
    const DeviceScope scope(device_);
    set_up(call);
    return queue_->submit(device_, options.stream, blocks(options), enqueue);
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    if (plan.route != RouteKind::automatic && !queue_->is_capturing())
      return resources_->device_setup->tuned.at(plan.route)->enqueue(call, plan, stream_op);
    if (host_comm_.size() > 1)
      return resources_->device_setup->route->enqueue(call, plan, stream_op);
    queue_adjusted_copy(plan.out, plan.in, plan.bytes, plan.reduction, plan.factor, blocks_,
                        stream_op.stream);
    stream_op.signal_completion();
  }

  void enqueue_packed(const Call& call, const Plan& packed, std::span<const BufferRef> buffers,
                      const StreamOp& stream_op) {
    PackArgs pack{};
    pack.packed = packed.out;
    for (uint32_t offset = 0; const BufferRef& buffer : buffers) {
      pack.buffers[pack.count] = buffer.data;
      pack.sizes[pack.count] = static_cast<uint32_t>(buffer.bytes);
      pack.offsets[pack.count++] =
          std::exchange(offset, offset + round_up(buffer.bytes, CollShape::kAlignment));
    }
    const unsigned blocks = std::min<size_t>(
        pack.count * divide_up(packed.bytes / pack.count + 1, kTileBytes), blocks_);
    launch_pack(pack, blocks, stream_op.stream);
    enqueue(call, packed, stream_op);
    pack.unpack = true;
    launch_pack(pack, blocks, stream_op.stream);
  }

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  int device_ = 0;  // Of the call that was vetted last.
  std::vector<int> nic_gpus_;
  unsigned blocks_ = 1;
  bool drained_ = false;
  std::shared_ptr<DeviceQueue> queue_;
  std::atomic<DeviceQueue*> shared_queue_{nullptr};  // Publishes it to `release_buffers`.
  std::unique_ptr<Resources> resources_;
};

}  // namespace

std::unique_ptr<Engine> Engine::make(HostComm& host_comm, P2pEngine& host_p2p) {
  return std::make_unique<CudaEngine>(host_comm, host_p2p);
}

}  // namespace tutti::cuda
