#pragma once

#include <optional>

#include "collective/job.h"
#include "collective/progress.h"
#include "collective/routes/host_hierarchy.h"
#include "collective/routes/memory_route.h"
#include "collective/routes/network_route.h"
#include "collective/tuning_rules.h"

namespace tutti {

// The host side of one communicator: some ranks of a job, their health and their host routes. Not
// thread-safe, except for its Health and Completions.
class HostComm final : public HostRoute {
 public:
  // Every member passes the same `id`, which must be unique in the job.
  HostComm(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks,
           milliseconds timeout);
  ~HostComm() override;
  // Must precede any collective. With `with_barrier`, returns only once all members have called it.
  // `parent` is the communicator that this one is made from.
  void open(bool with_barrier, const HostComm* parent = nullptr, bool by_shrink = false);
  // Collective. The same ranks, with this one's health but routes of its own. Replays of CUDA
  // graphs run there, since they come in no fixed order with this one's calls.
  std::unique_ptr<HostComm> open_for_replays(const Call& call) const;
  // Waits for the queued calls and their callbacks, then tells the peers that this rank is done.
  void leave();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(scope_.job_ranks.size()); }
  const std::shared_ptr<Job>& job() const { return job_; }
  const std::vector<int>& job_ranks() const { return scope_.job_ranks; }
  const Member& member(int rank) const { return job_->members()[scope_.job_ranks[rank]]; }
  bool shares_host(int peer) const { return member(peer).host == member(rank_).host; }
  bool shares_process(int peer) const { return member(peer).process == member(rank_).process; }
  const Hosts& hosts() const { return hosts_; }
  bool on_one_host() const { return hosts_.count() == 1; }
  // The intra-node communicator, which shares this one's health and threads. It exists only if
  // `hosts().is_hierarchical()`.
  HostComm& local() const { return *local_; }
  // A rank's number in the program's communicator, for errors. Equals `rank` except in `local()`.
  int comm_rank(int rank) const { return comm_ranks_[rank]; }
  const Settings& settings() const { return job_->settings(); }
  const TuningRules& tuning_rules() const { return tuning_rules_; }
  const Log& log() const { return log_; }
  // Null unless a trace or the debug log is on.
  DispatchLog* dispatch_log() { return dispatch_log_.if_enabled(); }
  const std::shared_ptr<Health>& health() const { return health_; }
  const std::shared_ptr<CallbackThread>& callback_thread() const { return callback_thread_; }
  Progress& progress() const { return *progress_; }
  int stripes() const { return network_.max_stripes(); }
  // The PCI bus IDs of the NICs that this rank sends on. Stripe s takes NIC s, modulo their count.
  std::vector<std::string> nic_bus_ids() const;
  // Registers host memory with the RDMA NICs now, and not in the first call that sends from it. It
  // stays registered until it is unmapped. Does nothing without such NICs.
  void register_with_nics(const void* data, size_t bytes) const;
  // Sends and receives have transports of their own, so that they never hold up a collective.
  TransportSet& p2p_transports() { return *p2p_transports_; }
  // The same on all members, and unique in the job.
  uint64_t id() const { return health_->group(); }
  // For cuda::FailureFlag: a word, 0 at first, that this host's ranks share. Null for a lone rank.
  std::atomic<int>* failure_flag() const { return failure_flag_; }

  // Runs a collective on host memory. Call on the progress thread, or after draining its queue.
  void run(const Call& call, const Plan& plan) override;
  bool run_unpacked(const Call& call, const Plan& plan,
                    std::span<const BufferRef> buffers) override {
    return memory_ && memory_->run_unpacked(call, plan, buffers);
  }
  // As `run`, from the caller's thread, after the queued calls.
  void run_now(const Call& call, const Plan& plan);

  // For SetupSteps. A purpose tells a communicator's connections apart. All ranks derive the same
  // sequence of purposes, and so the same IDs for new connections.
  ConnectionId connection_id() const { return scope_.connection_id; }
  uint64_t next_purpose(const Call& call) { return call.signature + ++purposes_; }

 private:
  // `whole` is the communicator whose health this one shares, if any.
  HostComm(std::shared_ptr<Job> job, ConnectionId connection_id, const std::vector<int>& job_ranks,
           milliseconds timeout, const HostComm* whole);
  std::unique_ptr<TransportSet> make_transports(uint64_t purpose, int stripe) const;
  int count_stripes() const;
  void register_buffers(const Plan& plan) const;
  void set_up(const Call& call);
  std::unique_ptr<Transport> connect_own_transport(const Call& call);

  std::shared_ptr<Job> job_;
  ConnectionScope scope_;
  int rank_;
  Hosts hosts_;
  TuningRules tuning_rules_{settings(), size(), hosts_.count()};
  std::vector<int> comm_ranks_;
  Log log_;
  DispatchLog dispatch_log_;
  std::shared_ptr<Health> health_;
  bool is_open_ = false;
  std::shared_ptr<CallbackThread> callback_thread_;
  std::unique_ptr<TransportSet> p2p_transports_;
  NetworkRoute network_;
  std::optional<MemoryRoute> memory_;
  Mapping flag_segment_;  // Holds the failure flag, where no `memory` route does.
  std::atomic<int>* failure_flag_ = nullptr;
  std::unique_ptr<HostComm> local_;
  std::optional<HostHierarchy> hierarchy_;
  std::shared_ptr<Progress> progress_;
  uint64_t purposes_ = 0;
};

}  // namespace tutti
