#pragma once

#include <map>
#include <mutex>

#include "api/arguments.h"
#include "api/call_gate.h"
#include "api/registry.h"
#include "api/trace_scope.h"
#include "collective/routes/dynamic_route.h"
#include "collective/routes/multi_buffer.h"
#include "collective/routes/norm_route.h"
#include "core/error.h"
#include "cuda/engine.h"
#include "cuda/runtime/locate.h"

namespace tutti {

// A nested class would otherwise be exported with its owner.
class __attribute__((visibility("hidden"))) Communicator::Impl {
 public:
  // Of no use until its HostComm is opened.
  Impl(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks,
       std::vector<int> parent_ranks, milliseconds timeout)
      : host_comm_(std::move(job), id, job_ranks, timeout),
        parent_ranks_(std::move(parent_ranks)),
        host_p2p_(host_comm_),
        call_builder_(host_comm_.rank(), host_comm_.size()) {}
  // The others hear that this rank has left before it frees anything, which can take long.
  ~Impl() {
    begin_closing();
    host_comm_.leave();
    // The `abort` that woke this thread may not have returned yet.
    const std::lock_guard lock(shrink_mutex_);
  }
  void begin_closing() {
    host_comm_.health()->exit_hold().lift();
    host_comm_.health()->begin_closing();
    // A callback may be waiting for a deferred receive to end, and may queue more calls.
    host_p2p_.end_deferral();
    host_comm_.callback_thread()->drain();
    finish_queued_calls();
  }

  // api/connect.cc
  static std::unique_ptr<Impl> connect(
      int rank, int size, const Config& config,
      const std::function<std::unique_ptr<Rendezvous>(const BootstrapArgs&)>& open);

  // api/split.cc
  std::unique_ptr<Impl> split(int color, int key);
  std::unique_ptr<Impl> subgroup(const std::vector<int>& ranks, milliseconds timeout);
  std::unique_ptr<Impl> shrink();
  void abort();
  void finalize();

  // api/collectives.cc
  Work run(const Arguments& arguments, const Options& options);
  Work barrier(const Options& options);

  // api/multi_buffer.cc
  Work run_replicas(Collective collective, const std::vector<Replica>& replicas, int root,
                    int root_replica, const Options& options);
  Work run_batch(const std::vector<Buffer>& buffers, const Options& options);

  // api/model_calls.cc
  Work run_norm(ConstBuffer in, Buffer residual, ConstBuffer weight, Buffer out, float epsilon,
                const Options& options);
  Work run_dynamic(ConstBuffer in, Buffer out, ConstBuffer in_counts, Buffer out_counts,
                   const Options& options);

  // api/p2p.cc
  Work exchange(std::span<const Send> sends, std::span<const Receive> receives,
                const Options& options);

  // api/memory.cc
  std::shared_ptr<Region> allocate(size_t bytes, Location location);
  std::shared_ptr<Region> register_memory(Buffer buffer);
  void prepare(const std::vector<int>& devices);
  void set_suspended(bool suspended);

  const HostComm& host_comm() const { return host_comm_; }
  const ForkGuard& fork_guard() const { return host_comm_.health()->fork_guard(); }
  const std::vector<int>& parent_ranks() const { return parent_ranks_; }
  void check() const { host_comm_.health()->check_thoroughly(); }
  Counters counters() const {
    if (cuda::Engine* engine = shared_engine_) engine->collect_replay_counts();
    return host_comm_.health()->recorder().counters();
  }
  // Whether a thread of the program is in a call.
  bool is_in_use() const { return gate_.is_in_use(); }

 private:
  // Every collective goes through here. `describe(call)` checks the arguments, and `act(call)` runs
  // the call once it has its number. A refused call takes a number too, or this rank's next call
  // would pair with the others' last.
  template <class Describe, class Act>
  auto issue(milliseconds timeout, Describe describe, Act act) {
    const auto lock = lock_calls();
    Health& health = *host_comm_.health();
    if (health.failed()) throw_failure();
    Call call{.timeout = timeout};
    try {
      describe(call);
    } catch (...) {
      call = {};
      health.number(call);
      fail_unless_refused();
    }
    health.number(call);
    const TraceScope scope(host_comm_, name(call.collective),
                           [&] { return tutti::describe(call); });
    try {
      return act(call);
    } catch (...) {
      fail_unless_refused();
    }
  }
  // Rethrows the exception being handled, as an Error.
  [[noreturn]] void fail_unless_refused();
  // Throws why the communicator has failed, once its open calls have let go of their buffers.
  [[noreturn]] void throw_failure();
  void throw_if_in_reduce_function() const;
  CallGate::Lock lock_calls() {
    throw_if_in_reduce_function();
    return CallGate::Lock(gate_);
  }

  Work run_on_host(HostRoute& route, const Call& call, const Plan& plan, const Options& options);
  // Checks that the options suit the buffers' memory, and returns whether that is a device's.
  // `location` is unknown for a call with no data.
  static bool is_on_device(std::optional<Location> location, const Options& options);
  // The same for a collective. Sets `call.on_device`, and then returns where the call will run.
  cuda::StreamInfo validate_location(std::optional<Location> location, const Options& options,
                                     Call& call);
  // Records in `call` whether it is being captured, and returns `where`.
  static cuda::StreamInfo noted_in(Call& call, const cuda::StreamInfo& where) {
    call.is_captured = where.is_captured() ? 1 : 0;
    return where;
  }
  static std::optional<int> device_of(std::optional<Location> location) {
    return location ? std::optional(location->index()) : std::nullopt;
  }
  std::optional<Location> locate_buffers(const Arguments& arguments, StreamView stream, Call& call,
                                         Plan& plan) const;
  bool compression_pays(const Call& call, const Plan& plan) const;
  // The sends and receives of a device alltoallv, in `p2p_ops_`.
  std::span<P2pOp> alltoallv_ops(const Call& call, const Plan& plan);
  void log_host_p2p(std::span<const P2pOp> ops);
  std::shared_ptr<Region> add_region(const cuda::StreamInfo& where, const Call& call, Region region,
                                     bool allocate);
  cuda::Engine& engine();
  void finish_queued_calls();
  std::unique_ptr<Impl> open_survivors();
  // A timeout of zero takes this communicator's.
  std::unique_ptr<Impl> make_child(uint64_t id, const std::vector<int>& ranks,
                                   milliseconds timeout = {}) const;
  std::unique_ptr<Impl> open_child(uint64_t id, const std::vector<int>& ranks, bool with_barrier,
                                   milliseconds timeout = {}) const;

  HostComm host_comm_;
  std::vector<int> parent_ranks_;
  P2pEngine host_p2p_;
  ReplicaRoute replica_route_{host_comm_, host_comm_.rank()};
  BatchRoute batch_route_{host_comm_};
  NormRoute norm_route_{host_comm_};
  DynamicRoute dynamic_route_{host_comm_, host_comm_.rank()};
  std::unique_ptr<cuda::Engine> engine_;
  std::atomic<cuda::Engine*> shared_engine_{nullptr};  // Publishes it to threads without the lock.

  std::mutex shrink_mutex_;
  std::shared_ptr<Health> shrinking_;  // What `abort` fails to end a shrink.

  std::mutex subgroups_mutex_;
  std::map<uint64_t, uint64_t> subgroups_;  // How many were made of each list of ranks.

  CallGate gate_{*host_comm_.callback_thread()};
  CallBuilder call_builder_;
  Registry registry_;
  std::byte barrier_token_{};
  // Working space that only grows.
  std::vector<BufferRef> buffer_refs_;
  std::vector<BufferRef> sorted_;
  std::vector<cuda::ReplicaStream> replica_streams_;
  std::vector<P2pOp> p2p_ops_;
};

}  // namespace tutti
