#include "cuda/engine.h"

#include <algorithm>

#include "collective/routes/multi_buffer.h"
#include "cuda/kernels/local.h"
#include "cuda/p2p/device_p2p.h"
#include "cuda/p2p/tags.h"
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

  StreamInfo validate(std::optional<int> device, StreamView stream) override {
    const StreamInfo where = validate_stream(device, stream);
    if (where.is_captured() && !is_set_up())
      fail(ErrorCode::unsupported,
           "the first device call sets up the GPUs, and cannot be captured in a graph: call "
           "prepare() first");
    if (!is_set_up() || host_comm_.size() == 1) return where;

    if (where.is_captured() && !device_setup().route->can_capture())
      fail(ErrorCode::unsupported, "the {} route cannot be captured in a graph",
           name(device_setup().kind));
    if (where.device != device_setup().primary_device() && !device_setup().any_device_ok) {
      throw_invalid(
          "the buffer is on GPU {}, but this rank reaches the others from GPU {}: use a "
          "communicator for each GPU, or pass a replica on each",
          where.device, device_setup().primary_device());
    }
    return where;
  }

  Work run(const StreamInfo& where, const Call& call, const Plan& plan,
           const Options& options) override {
    return submit(where, call, options, [&](const StreamOp& stream_op) {
      if (call.collective != Collective::barrier) return enqueue(call, plan, stream_op);
      // A barrier reduces one byte, in device memory if there is any: a copy within host memory
      // would make this thread wait for the stream.
      auto& pack_buffer = resources_->device_setup->pack_buffer;
      std::byte* token = pack_buffer ? pack_buffer->data()
                                     : reinterpret_cast<std::byte*>(&stream_op.status->token);
      enqueue(call, in_place_on(plan, token, 1), stream_op);
    });
  }

  Work run_batch(const StreamInfo& where, const Call& call, const Plan& plan,
                 const Options& options) override {
    return submit(where, call, options, [&](const StreamOp& stream_op) {
      auto& pack_buffer = resources_->device_setup->pack_buffer;
      const bool packs = pack_buffer && where.device == device_setup().primary_device();
      const Packing limits{packs ? Budget::kPage / 2 : 0, Budget::kPage, PackArgs::kMaxBuffers,
                           CollShape::kAlignment};
      for_each_pack(plan.whole.buffers, limits,
                    [&](std::span<const BufferRef> buffers, size_t bytes) {
                      if (buffers.size() == 1)
                        return enqueue(call, in_place_on(plan, buffers[0].data, bytes),
                                       stream_op.without_completion());
                      enqueue_packed(call, in_place_on(plan, pack_buffer->data(), bytes), buffers,
                                     stream_op.without_completion());
                    });
      stream_op.signal_completion();
    });
  }

  void allocate(const StreamInfo& where, const Call& call, Region& region) override {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    allocate_region(device_setup().setup(host_comm_, call, *queue_), device_setup().reaches_peers(),
                    region);
  }

  void register_memory(const StreamInfo& where, const Call& call, Region& region) override {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    register_region(device_setup().setup(host_comm_, call, *queue_), device_setup().reaches_peers(),
                    region);
  }

  StreamInfo validate_exchange(std::optional<int> device, StreamView stream,
                               std::span<const P2pOp> ops, ExchangeKind kind) override {
    const StreamInfo where =
        route_carries_messages_ ? validate(device, stream) : validate_stream(device, stream);
    resources_->p2p.validate(where, ops, kind);
    return where;
  }

  Work exchange(const StreamInfo& where, std::span<const P2pOp> ops,
                const Options& options) override {
    return submit_exchange(where, {}, {ops, ExchangeKind::messages}, options);
  }

  Work alltoallv(const StreamInfo& where, const Call& call, std::span<P2pOp> ops,
                 const Options& options) override {
    const DeviceScope scope(where.device);
    if (!where.is_captured()) set_up(call, {&where.device, 1});
    for (P2pOp& op : ops) op.tag = alltoallv_tag(call.signature);
    return submit_exchange(where, call, {ops, ExchangeKind::alltoallv}, options);
  }

  StreamInfo validate_replicas(std::span<const ReplicaStream> replica_streams) override {
    int primary_device = 0;
    if (is_set_up()) {
      primary_device = device_setup().primary_device();
    } else {
      const std::vector<int> devices = devices_of(replica_streams);
      validate_devices(devices);
      primary_device = primary_device_among(devices);
    }
    const ReplicaStream& lead = replica_streams[Replicas::lead_of(replica_streams, primary_device)];
    for (const ReplicaStream& one : replica_streams) {
      if (one.stream.is_set() && one.stream.get() == lead.stream.get() && one.device == lead.device)
        continue;
      const DeviceScope scope(one.device);
      queue_->validate(one.device, one.stream);
    }
    return validate(lead.device, lead.stream);
  }

  Work run_replicas(const StreamInfo& where, const Call& call, const Plan& plan,
                    std::span<const ReplicaStream> replica_streams,
                    const Options& options) override {
    const DeviceScope scope(where.device);
    if (!is_set_up()) set_up(call, devices_of(replica_streams));
    const bool waits = !options.async &&
                       std::any_of(replica_streams.begin(), replica_streams.end(),
                                   [](const ReplicaStream& one) { return !one.stream.is_set(); });
    return queue_->submit(where, waits, [&](const StreamOp& stream_op) {
      resources_->replicas->enqueue(call, plan, replica_streams, stream_op);
    });
  }

  void validate_devices(std::span<const int> devices) override {
    for (const int device : devices) require_device(device);
    validate(primary_device_among(devices), {});
  }

  void prepare(const Call& call, std::span<const int> devices) override {
    for (const int device : devices) queue_->own_stream(device);
    if (!is_set_up()) return set_up(call, devices);
    prepare_replicas(call, devices);
  }

  void suspend(const Call& call) override {
    if (!is_set_up() || !device_setup().route || is_suspended_) return;
    const SetupContext setup = device_setup().setup(host_comm_, call, *queue_);
    const DeviceScope scope(setup.device);
    setup.barrier();
    synchronize(setup.device);  // The queue does not know of replays.
    is_suspended_ = true;
    device_setup().route->suspend();
    setup.barrier();  // Pages are free once all ranks have unmapped them.
  }

  void resume(const Call& call) override {
    if (!is_suspended_) return;
    const DeviceScope scope(device_setup().primary_device());
    try {
      device_setup().route->resume(device_setup().setup(host_comm_, call, *queue_));
    } catch (const Unusable&) {
      device_setup().route->suspend();  // So that another try can follow.
      throw;
    }
    is_suspended_ = false;
  }

 private:
  // All that the GPU uses while a call runs.
  struct Resources {
    Resources(HostComm& host_comm, P2pEngine& host_p2p, DeviceQueue& queue)
        : p2p(host_comm, host_p2p, queue) {}

    std::shared_ptr<DeviceQueue> queue;  // Set only to keep the queue alive, once these are leaked.
    DeviceP2p p2p;
    std::optional<DeviceSetup> device_setup;
    std::optional<Replicas> replicas;
  };

  static bool waits(const Options& options) { return !options.stream.is_set() && !options.async; }

  static std::vector<int> devices_of(std::span<const ReplicaStream> replica_streams) {
    std::vector<int> devices(replica_streams.size());
    std::transform(replica_streams.begin(), replica_streams.end(), devices.begin(),
                   [](const ReplicaStream& one) { return one.device; });
    return devices;
  }

  bool is_set_up() const { return queue_ && resources_->device_setup; }
  const DeviceSetup& device_setup() const { return *resources_->device_setup; }

  // The one of `devices` that is the primary device, or would become it. If none is, the first.
  int primary_device_among(std::span<const int> devices) const {
    if (!is_set_up()) return find_nic_gpus(host_comm_, {devices.begin(), devices.end()})[0];
    const int primary = device_setup().primary_device();
    return std::count(devices.begin(), devices.end(), primary) > 0 ? primary : devices[0];
  }

  // Makes the queue at the first device call, on that call's device.
  StreamInfo validate_stream(std::optional<int> device, StreamView stream) {
    if (is_suspended_) throw_invalid("the communicator is suspended");
    if (!device)
      device = is_set_up() ? device_setup().primary_device() : device_of_stream(stream.get());
    const DeviceScope scope(*device);
    if (!queue_) {
      const RelaxedCapture relaxed;
      queue_ = std::make_shared<DeviceQueue>(host_comm_, *device);
      resources_ = std::make_unique<Resources>(host_comm_, host_p2p_, *queue_);
      shared_queue_ = queue_.get();
    }
    return queue_->validate(*device, stream);
  }

  // Collective, the first time. `devices` are those that this rank will use.
  void set_up(const Call& call, std::span<const int> devices) {
    if (is_set_up()) return;
    resources_->device_setup.emplace(host_comm_, call, *queue_,
                                     find_nic_gpus(host_comm_, {devices.begin(), devices.end()}));
    resources_->replicas.emplace(host_comm_, *queue_, device_setup());
    blocks_ = max_blocks_for(device_setup().primary_device(), host_comm_.settings(), 2);
    if (device_setup().route && device_setup().route->carries_messages())
      choose_message_route(call);
    prepare_replicas(call, devices);
  }

  // A message that was sent before the set-up may be received after it, so its pair must keep their
  // connection. And one exchange cannot use both ways at once.
  void choose_message_route(const Call& call) {
    const std::vector<uint8_t> connected =
        SetupSteps{host_comm_, call}.gather_all<uint8_t>(resources_->p2p.has_connections() ? 1 : 0);
    route_carries_messages_ = std::count(connected.begin(), connected.end(), 1) == 0;
    if (route_carries_messages_ || host_comm_.rank() != 0) return;
    host_comm_.log()(LogLevel::warn,
                     "device messages do not take the nccl route, since some came before the first "
                     "collective: call prepare() first");
  }

  // Setting up can wait for the GPU, so no rank may start a kernel that waits for a rank that is
  // still setting up.
  void prepare_replicas(const Call& call, std::span<const int> devices) {
    if (const auto error =
            SetupSteps{host_comm_, call}.attempt([&] { resources_->replicas->prepare(devices); }))
      throw Error(*error);
  }

  template <class Enqueue>
  Work submit(const StreamInfo& where, const Call& call, const Options& options, Enqueue enqueue) {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    return queue_->submit(where, waits(options), enqueue);
  }

  // `call` is empty for messages, which have no sequence number.
  Work submit_exchange(const StreamInfo& where, const Call& call, const Exchange& exchange,
                       const Options& options) {
    const DeviceScope scope(where.device);
    const milliseconds timeout = host_comm_.health()->timeout_or_default(options.timeout);
    if (route_carries_messages_) {
      Call timed = call;
      timed.on_device = true;
      timed.timeout = timeout;
      if (DispatchLog* log = host_comm_.dispatch_log()) log->add(call, {name(device_setup().kind)});
      return queue_->submit(where, waits(options), [&](const StreamOp& stream_op) {
        resources_->p2p.queue_own_messages(exchange.ops, stream_op.stream);
        device_setup().route->exchange(host_p2p_, timed, exchange, stream_op);
      });
    }
    resources_->p2p.connect(where, exchange.ops, timeout);
    return queue_->submit(where, waits(options), [&](const StreamOp& stream_op) {
      resources_->p2p.enqueue(exchange, where.device, timeout, stream_op);
      if (DispatchLog* log = host_comm_.dispatch_log()) resources_->p2p.log_dispatches(*log, call);
    });
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    // A tuning table names only routes that cannot be captured.
    if (plan.whole.route != RouteKind::automatic && !stream_op.is_captured)
      return device_setup().tuned.at(plan.whole.route)->enqueue(call, plan, stream_op);
    if (host_comm_.size() > 1) return device_setup().route->enqueue(call, plan, stream_op);
    plan.log_dispatch(call, {kLocalRoute});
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
        pack.count * divide_up(packed.bytes / pack.count + 1, kMinBlockBytes), blocks_);
    packed.log_dispatch(call, {kLocalRoute, "", "pack", blocks});
    launch_pack(pack, blocks, stream_op.stream);
    enqueue(call, packed, stream_op);
    pack.unpack = true;
    launch_pack(pack, blocks, stream_op.stream);
  }

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  unsigned blocks_ = 1;
  bool route_carries_messages_ = false;
  bool is_suspended_ = false;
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
