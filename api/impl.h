#pragma once

#include <map>
#include <mutex>

#include "api/arguments.h"
#include "api/registry.h"
#include "api/trace_scope.h"
#include "collective/routes/multi_buffer.h"
#include "core/error.h"
#include "cuda/engine.h"

namespace tutti {

// A nested class would otherwise be exported with its owner.
class __attribute__((visibility("hidden"))) Communicator::Impl {
 public:
  // Of no use until its group is opened.
  Impl(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks,
       std::vector<int> parent_ranks)
      : group_(std::move(job), id, job_ranks),
        parent_ranks_(std::move(parent_ranks)),
        post_(group_),
        describer_(group_.rank(), group_.size()) {}
  // The others hear that this rank has left before it frees anything, which can take long.
  ~Impl() {
    group_.health()->exit_hold().lift();
    group_.health()->begin_closing();
    finish_queued_calls();
    group_.leave();
  }

  // api/connect.cc
  static std::unique_ptr<Impl> connect(
      int rank, int size, const Config& config,
      const std::function<std::unique_ptr<Rendezvous>(const Seat&)>& open);

  // api/split.cc
  std::unique_ptr<Impl> split(int color, int key);
  std::unique_ptr<Impl> subgroup(const std::vector<int>& ranks);
  std::unique_ptr<Impl> shrink();
  void abort();

  // api/collectives.cc
  Work run(const Arguments& arguments, const Options& options);
  Work barrier(const Options& options);

  // api/multi_buffer.cc
  Work run_replicas(Collective collective, const std::vector<Replica>& replicas, int root,
                    int root_replica, const Options& options);
  Work run_batch(const std::vector<Buffer>& buffers, const Options& options);

  // api/p2p.cc
  Work exchange(std::span<const Send> sends, std::span<const Receive> receives,
                const Options& options);

  // api/memory.cc
  std::shared_ptr<Region> allocate(size_t bytes, Location where);
  std::shared_ptr<Region> register_memory(Buffer buffer);
  void prepare(const std::vector<int>& devices);

  const Group& group() const { return group_; }
  const Birth& birth() const { return group_.health()->birth(); }
  const std::vector<int>& parent_ranks() const { return parent_ranks_; }
  void check() const { group_.health()->check_thoroughly(); }
  // Whether a thread of the program is in a call.
  bool is_in_use();

 private:
  // Every collective goes through here. `describe(call)` checks the arguments, and `act(call)` runs
  // the call once it has its number. A refused call takes a number too, or this rank's next call
  // would pair with the others' last.
  template <class Describe, class Act>
  auto issue(milliseconds timeout, Describe describe, Act act) {
    const auto lock = lock_calls();
    Health& health = *group_.health();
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
    const Span span(group_, name(call.collective), [&] { return tutti::describe(call); });
    try {
      return act(call);
    } catch (...) {
      fail_unless_refused();
    }
  }
  // Rethrows the exception being handled, as an Error.
  [[noreturn]] void fail_unless_refused();
  // Throws why the group has failed, once its open calls have let go of their buffers.
  [[noreturn]] void throw_failure();
  void refuse_a_reduce_function() const;
  std::unique_lock<std::mutex> lock_calls() {
    refuse_a_reduce_function();
    return std::unique_lock(mutex_);
  }

  Work run_on_host(HostRoute& route, const Call& call, const Plan& plan, const Options& options);
  // Vets a call for the place that its buffers are in, and writes that into `call`.
  void settle_location(std::optional<Location> location, const Options& options, Call& call,
                       bool between_pairs = false);
  std::optional<Location> locate_buffers(const Arguments& arguments, StreamView stream, Call& call,
                                         Plan& plan) const;
  void vet_alltoallv_on_device(const Call& call, const Plan& plan);
  Work alltoallv_on_device(const Call& call, const Options& options);
  std::shared_ptr<Region> add_region(const Call& call, Region region, bool allocate);
  cuda::Engine& engine();
  void finish_queued_calls();
  std::unique_ptr<Impl> open_survivors();
  std::unique_ptr<Impl> make_child(uint64_t id, const std::vector<int>& ranks) const;
  std::unique_ptr<Impl> open_child(uint64_t id, const std::vector<int>& ranks, bool meet) const;

  Group group_;
  std::vector<int> parent_ranks_;
  Post post_;
  ReplicaRoute replica_route_{group_, group_.rank()};
  BatchRoute batch_route_{group_};
  std::unique_ptr<cuda::Engine> engine_;
  std::atomic<cuda::Engine*> shared_engine_{nullptr};  // Publishes it to threads without the lock.

  std::mutex shrink_mutex_;
  std::shared_ptr<Health> shrinking_;  // What `abort` fails to end a shrink.

  std::mutex mutex_;  // The order in which threads take it is the order of their calls.
  std::atomic<int> unlocked_calls_{0};  // Those of `subgroup` and `shrink`, which wait without it.
  Describer describer_;
  Registry registry_;
  std::map<uint64_t, uint64_t> subgroups_;  // How many were made of each list of ranks.
  std::byte barrier_token_{};
  // Working space that only grows.
  std::vector<Piece> pieces_;
  std::vector<Piece> sorted_;
  std::vector<cuda::Placement> placements_;
  std::vector<Parcel> parcels_;
};

}  // namespace tutti
