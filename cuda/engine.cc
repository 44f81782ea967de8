#include "cuda/engine.h"

#include <algorithm>

#include "cuda/batch_packer.h"
#include "cuda/failure_flag.h"
#include "cuda/graphs/graph_memory.h"
#include "cuda/p2p/exchanges.h"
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
    if (!resources_ || std::exchange(is_finished_, true)) return;
    drained_ = queues().drain();
    if (drained_) queues().context().await_replays();
    // No stream is left to release, and the failure by which `shrink` ends a communicator is not
    // announced. So the flag goes, after a last look for the Works that are asked later.
    host_comm_.health()->settle();
    failure_flag_.reset();
    resources_->exchanges.stop();
    for (DeviceQueue* queue : queues().all()) queue->detach();
    if (is_set_up()) device_setup().close_routes(!queues().context().graph_token().expired());
  }

  void release_buffers() override {
    if (Resources* resources = shared_resources_) resources->queues.drain();
  }

  void collect_replay_counts() override {
    if (Resources* resources = shared_resources_) resources->replay_counter.collect();
  }

  ~CudaEngine() override {
    if (!resources_) return;
    if (!drained_) {
      // The GPU may yet touch this memory, so it is never given back.
      std::ignore = resources_.release();
      return;
    }
    // CUDA lets go of a destroyed graph's objects a moment later.
    const std::weak_ptr<void> graphs = queues().context().graph_token();
    for (const Countdown countdown(20ms); !graphs.expired() && !countdown.is_over();)
      std::this_thread::sleep_for(200us);
    if (!graphs.expired()) keep_for_graphs(std::move(resources_), graphs);
    resources_.reset();
    free_unused_graph_resources();
  }

  StreamInfo validate(std::optional<int> device, StreamView stream) override {
    const StreamInfo where = validate_stream(device, stream);
    if (where.is_captured() && !is_set_up())
      fail(ErrorCode::unsupported,
           "the first device call sets up the GPUs, and cannot be captured in a graph: call "
           "prepare() first");
    if (!is_set_up() || host_comm_.size() == 1) return where;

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
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    const bool has_own_buffers = call.collective != Collective::barrier;
    const ReplayCounts* counts =
        host_comm_.size() > 1 && has_own_buffers ? route_of(plan).replay_counts() : nullptr;
    if (counts != nullptr) resources_->replay_counter.watch_if_captured(where, counts);
    const std::array buffers = uses_of(plan, host_comm_.rank());
    const Submission submission{where, call, waits(options), counts != nullptr, buffers,
                                {},    {},   queues().all()};
    return queue().submit(submission, [&](const StreamOp& stream_op) {
      if (has_own_buffers) return enqueue(call, plan, stream_op);
      // A barrier reduces four bytes, in device memory if there is any: a copy within host memory
      // would make this thread wait for the stream.
      auto& pack_buffer = resources_->device_setup->pack_buffer;
      std::byte* token = pack_buffer ? pack_buffer->data()
                                     : reinterpret_cast<std::byte*>(&stream_op.status->token);
      enqueue(call, in_place_on(plan, token, sizeof(uint32_t)), stream_op);
    });
  }

  Work run_batch(const StreamInfo& where, const Call& call, const Plan& plan,
                 const Options& options) override {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    return submit_on_buffers(where, call, plan, waits(options), [&](const StreamOp& stream_op) {
      bool has_signalled = false;
      for (std::span<const BufferRef> left = plan.whole.buffers; !left.empty();) {
        const auto some = left.first(std::min(left.size(), kMaxBatchBuffers));
        left = left.subspan(some.size());
        has_signalled =
            host_comm_.size() > 1 &&
            device_setup().route->enqueue_batch(
                call, plan, some, left.empty() ? stream_op : stream_op.without_completion());
        if (!has_signalled) enqueue_packs(where, call, plan, some, stream_op.without_completion());
      }
      if (!has_signalled) stream_op.signal_completion();
    });
  }

  Work run_model_call(const StreamInfo& where, const Call& call, const Plan& plan,
                      const Options& options) override {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    DeviceRoute* route = device_setup().route.get();
    const bool has_kernel = route != nullptr && route->has_model_kernels();
    if (has_kernel) resources_->replay_counter.watch_if_captured(where, route->replay_counts());
    const bool is_norm = call.collective == Collective::allreduce_rms_norm;
    const std::array buffers = is_norm ? uses_of_norm(call, plan) : uses_of_dynamic(call, plan);
    const Submission submission{where, call, waits(options), has_kernel, buffers,
                                {},    {},   queues().all()};
    return queue().submit(submission, [&](const StreamOp& stream_op) {
      if (has_kernel) return route->enqueue(call, plan, stream_op);
      if (!is_norm) return device_setup().relay->enqueue(call, plan, stream_op);
      if (route != nullptr)
        route->enqueue(call, plan.step_on(plan, plan.in, plan.out), stream_op.without_completion());
      queue_local_norm(call, plan, stream_op);
    });
  }

  void allocate(const StreamInfo& where, const Call& call, Region& region) override {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    allocate_region(device_setup().setup(host_comm_, call, queue()), device_setup().reaches_peers(),
                    region);
  }

  void register_memory(const StreamInfo& where, const Call& call, Region& region) override {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    register_region(device_setup().setup(host_comm_, call, queue()), device_setup().reaches_peers(),
                    region);
  }

  StreamInfo validate_exchange(std::optional<int> device, StreamView stream,
                               std::span<const P2pOp> ops, ExchangeKind kind) override {
    const bool needs_route =
        kind == ExchangeKind::alltoallv || (is_set_up() && device_setup().message_route);
    const StreamInfo where =
        needs_route ? validate(device, stream) : validate_stream(device, stream);
    resources_->exchanges.validate(where, ops, kind);
    return where;
  }

  Work exchange(const StreamInfo& where, std::span<const P2pOp> ops,
                const Options& options) override {
    return resources_->exchanges.submit(where, {}, {ops, ExchangeKind::messages}, options.timeout,
                                        waits(options));
  }

  Work alltoallv(const StreamInfo& where, const Call& call, std::span<P2pOp> ops,
                 const Options& options) override {
    const DeviceScope scope(where.device);
    set_up(call, {&where.device, 1});
    for (P2pOp& op : ops) op.tag = alltoallv_tag(call.signature);
    return resources_->exchanges.submit(where, call, {ops, ExchangeKind::alltoallv},
                                        options.timeout, waits(options));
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
    const StreamInfo where = validate(lead.device, lead.stream);
    for (const ReplicaStream& one : replica_streams) {
      if (one.stream.is_set() && one.stream.get() == lead.stream.get() && one.device == lead.device)
        continue;
      const DeviceScope scope(one.device);
      if (queues().context().validate(one.device, one.stream).capture_id != where.capture_id)
        throw_invalid(
            "the replicas' streams must all be in the same graph capture, or all in none");
    }
    return where;
  }

  Work run_replicas(const StreamInfo& where, const Call& call, const Plan& plan,
                    std::span<const ReplicaStream> replica_streams,
                    const Options& options) override {
    const DeviceScope scope(where.device);
    if (!is_set_up()) set_up(call, devices_of(replica_streams));
    const bool waits = !options.async &&
                       std::any_of(replica_streams.begin(), replica_streams.end(),
                                   [](const ReplicaStream& one) { return !one.stream.is_set(); });
    Work work = submit_on_buffers(where, call, plan, waits, [&](const StreamOp& stream_op) {
      resources_->replicas->enqueue(call, plan, replica_streams, stream_op);
    });
    // The queue has added nodes of its own, and any replica's stream may be the capture's origin.
    if (where.is_captured()) resources_->replicas->fork();
    return work;
  }

  void validate_devices(std::span<const int> devices) override {
    for (const int device : devices) require_device(device);
    validate(primary_device_among(devices), {});
  }

  void prepare(const Call& call, std::span<const int> devices) override {
    for (const int device : devices) queues().context().utility_stream(device);
    if (!is_set_up()) return set_up(call, devices);
    prepare_replicas(call, devices);
  }

  void suspend(const Call& call) override {
    if (!is_set_up() || !device_setup().route || is_suspended_) return;
    const SetupContext setup = device_setup().setup(host_comm_, call, queue());
    const DeviceScope scope(setup.device);
    setup.barrier();
    synchronize(setup.device);  // The queue does not know of replays.
    is_suspended_ = true;
    resources_->replay_counter.set_suspended(true);
    device_setup().route->suspend();
    setup.barrier();  // Pages are free once all ranks have unmapped them.
  }

  void resume(const Call& call) override {
    if (!is_suspended_) return;
    const DeviceScope scope(device_setup().primary_device());
    try {
      device_setup().route->resume(device_setup().setup(host_comm_, call, queue()));
    } catch (const Unusable&) {
      device_setup().route->suspend();  // So that another try can follow.
      throw;
    }
    is_suspended_ = false;
    resources_->replay_counter.set_suspended(false);
  }

 private:
  // All that the GPU uses while a call runs.
  struct Resources {
    Resources(HostComm& host_comm, P2pEngine& host_p2p, int device)
        : queues(host_comm, device),
          replay_counter(host_comm.health()->recorder(), queues.context()),
          exchanges(host_comm, host_p2p, queues, replay_counter) {}

    DeviceQueues queues;
    ReplayCounter replay_counter;
    Exchanges exchanges;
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

  bool is_set_up() const { return resources_ && resources_->device_setup; }
  DeviceQueues& queues() const { return resources_->queues; }
  DeviceQueue& queue() const { return queues().of_collectives(); }
  const DeviceSetup& device_setup() const { return *resources_->device_setup; }

  // The one of `devices` that is the primary device, or would become it. If none is, the first.
  int primary_device_among(std::span<const int> devices) const {
    if (!is_set_up()) return find_nic_gpus(host_comm_, {devices.begin(), devices.end()})[0];
    const int primary = device_setup().primary_device();
    return std::count(devices.begin(), devices.end(), primary) > 0 ? primary : devices[0];
  }

  // Makes the queues at the first device call, on that call's device.
  StreamInfo validate_stream(std::optional<int> device, StreamView stream) {
    if (is_suspended_) throw_invalid("the communicator is suspended");
    if (!device)
      device = is_set_up() ? device_setup().primary_device() : device_of_stream(stream.get());
    const DeviceScope scope(*device);
    if (!resources_) {
      const RelaxedCapture relaxed;
      resources_ = std::make_unique<Resources>(host_comm_, host_p2p_, *device);
      shared_resources_ = resources_.get();
      if (host_comm_.failure_flag() != nullptr) failure_flag_.emplace(host_comm_);
    }
    return queues().context().validate(*device, stream);
  }

  // Collective, the first time. `devices` are those that this rank will use.
  void set_up(const Call& call, std::span<const int> devices) {
    if (is_set_up()) return;
    resources_->device_setup.emplace(host_comm_, call, queue(),
                                     find_nic_gpus(host_comm_, {devices.begin(), devices.end()}));
    resources_->replicas.emplace(host_comm_, queue(), device_setup());
    blocks_ = max_blocks_for(device_setup().primary_device(), host_comm_.settings(), 2);
    resources_->exchanges.set_up(call, *resources_->device_setup);
    prepare_replicas(call, devices);
  }

  // Setting up can wait for the GPU, so no rank may start a kernel that waits for a rank that is
  // still setting up.
  void prepare_replicas(const Call& call, std::span<const int> devices) {
    if (const auto error =
            SetupSteps{host_comm_, call}.attempt([&] { resources_->replicas->prepare(devices); }))
      throw Error(*error);
  }

  // For a call that works in place on `plan.whole.buffers`.
  template <class Enqueue>
  Work submit_on_buffers(const StreamInfo& where, const Call& call, const Plan& plan,
                         bool is_blocking, Enqueue enqueue) {
    uses_.clear();
    for (const BufferRef& buffer : plan.whole.buffers)
      uses_.push_back({buffer.data, buffer.bytes, true});
    return queue().submit({where, call, is_blocking, false, uses_, {}, {}, queues().all()},
                          enqueue);
  }

  DeviceRoute& route_of(const Plan& plan) const {
    return plan.whole.route == RouteKind::automatic ? *device_setup().route
                                                    : *device_setup().tuned.at(plan.whole.route);
  }

  void enqueue(const Call& call, const Plan& plan, const StreamOp& stream_op) {
    if (host_comm_.size() > 1) return route_of(plan).enqueue(call, plan, stream_op);
    plan.log_dispatch(call, {kLocalRoute});
    queue_adjusted_copy(plan.out, plan.in, plan.bytes, plan.reduction, plan.factor, blocks_,
                        stream_op.stream);
    stream_op.signal_completion();
  }

  void enqueue_packs(const StreamInfo& where, const Call& call, const Plan& plan,
                     std::span<const BufferRef> buffers, const StreamOp& stream_op) {
    auto& pack_buffer = resources_->device_setup->pack_buffer;
    const bool packs = pack_buffer && where.device == device_setup().primary_device();
    const BatchPacker packer{packs ? pack_buffer->data() : nullptr, blocks_, stream_op.stream};
    packer.queue(call, plan, buffers, [&](const Plan& pack) { enqueue(call, pack, stream_op); });
  }

  HostComm& host_comm_;
  P2pEngine& host_p2p_;
  unsigned blocks_ = 1;
  bool is_suspended_ = false;
  bool is_finished_ = false;
  bool drained_ = false;
  std::optional<FailureFlag> failure_flag_;
  std::unique_ptr<Resources> resources_;
  std::atomic<Resources*> shared_resources_{nullptr};  // Publishes them to other threads.
  std::vector<BufferUse> uses_;                        // Working space that only grows.
};

}  // namespace

std::unique_ptr<Engine> Engine::make(HostComm& host_comm, P2pEngine& host_p2p) {
  return std::make_unique<CudaEngine>(host_comm, host_p2p);
}

}  // namespace tutti::cuda
