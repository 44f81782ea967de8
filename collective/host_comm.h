#pragma once

#include <array>
#include <optional>

#include "collective/job.h"
#include "collective/progress.h"
#include "collective/routes/hierarchy.h"
#include "collective/routes/memory_route.h"
#include "collective/routes/network_route.h"
#include "collective/tuning_rules.h"

namespace tutti {

// The host side of one communicator: some ranks of a job, their health and their host routes.
// One thread at a time, but for what Health and Completion allow.
class HostComm final : public HostRoute, private Hierarchy::Stages {
 public:
  // Every member makes the same `id`, and no other group of the job has it.
  HostComm(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks);
  ~HostComm() override;
  // Comes before any call. With `with_barrier`, it returns only once all members have come.
  // `parent` is the group that this one is made from.
  void open(bool with_barrier, const HostComm* parent = nullptr, bool by_shrink = false);
  // Waits for the queued calls and their callbacks, and tells the others that no more will come.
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
  // Where the hosts are tiered: the ranks of this one. They share this group's health and threads.
  HostComm& local() const { return *local_; }
  // A rank's number in the communicator, for errors.
  int comm_rank(int rank) const { return comm_ranks_[rank]; }
  const Settings& settings() const { return job_->settings(); }
  const TuningRules& tuning_rules() const { return tuning_rules_; }
  const Log& log() const { return log_; }
  const std::shared_ptr<Health>& health() const { return health_; }
  const std::shared_ptr<CallbackThread>& callback_thread() const { return callback_thread_; }
  Progress& progress() const { return *progress_; }
  int stripes() const { return network_.max_stripes(); }
  // The PCI bus IDs of the NICs that this rank leaves by. Stripe s takes number s, in a circle.
  std::vector<std::string> nic_bus_ids() const;
  // Sends and receives have transports of their own, so that they never hold up a collective.
  TransportSet& p2p_transports() { return *p2p_transports_; }
  // A number that all members derive alike, and that no other group has.
  uint64_t id() const { return health_->group(); }

  // Runs a collective on host memory. For the progress thread, or after it is drained.
  void run(const Call& call, const Plan& plan) override;

  // The rest are steps of a set-up. They block, and all ranks take them as parts of `call`.

  template <class T>
  std::vector<T> gather_all(const Call& call, const T& own) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(size());
    gather_bytes(call, &own, all.data(), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
    return all;
  }
  void barrier(const Call& call);
  // Runs `step`, and returns on all ranks the error of the first rank on which it threw.
  std::optional<Error> attempt(const Call& call, const std::function<void()>& step);
  // On one host: gives `own` to all ranks, and calls `take` with each other rank's.
  void exchange_descriptors(const Call& call, const Descriptor& own,
                            const std::function<void(int rank, Descriptor)>& take);
  // On one host: zeroed memory that all ranks share.
  Mapping share_segment(const Call& call, size_t bytes);
  // Between two ranks of one host, from any thread. Both name the same `purpose`, once.
  void give_descriptor(const Call& call, int peer, uint64_t purpose, const Descriptor& own) const;
  Descriptor take_descriptor(const Call& call, int peer, uint64_t purpose) const;

 private:
  HostComm(std::shared_ptr<Job> job, ConnectionId connection_id, const std::vector<int>& job_ranks,
           const HostComm* whole);
  std::unique_ptr<TransportSet> make_transports(uint64_t purpose, int stripe) const;
  int count_stripes() const;
  void set_up(const Call& call);
  std::unique_ptr<Transport> connect_own_transport(const Call& call);
  void run_now(const Call& call, const Plan& plan);
  void gather_bytes(const Call& call, const void* own, void* all, size_t bytes);

  void intra_node(const Call& call, const Plan& plan) override { local_->run(call, plan); }
  void inter_node(const Call& call, const Plan& plan) override { network_.run(call, plan); }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  std::byte* scratch(size_t bytes) override;

  std::shared_ptr<Job> job_;
  ConnectionScope scope_;
  int rank_;
  Hosts hosts_;
  TuningRules tuning_rules_{settings(), size(), hosts_.count()};
  std::vector<int> comm_ranks_;
  Log log_;
  std::shared_ptr<Health> health_;
  bool is_open_ = false;
  std::shared_ptr<CallbackThread> callback_thread_;
  std::unique_ptr<TransportSet> p2p_transports_;
  NetworkRoute network_;
  std::optional<MemoryRoute> memory_;
  std::unique_ptr<HostComm> local_;
  std::optional<Hierarchy> hierarchy_;
  std::vector<std::byte> scratch_;
  std::shared_ptr<Progress> progress_;
  uint64_t handovers_ = 0;
};

}  // namespace tutti
