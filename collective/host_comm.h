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
// One thread at a time, but for what Health and Timeline allow.
class Group final : public HostRoute, private Hierarchy::Stages {
 public:
  // Every member makes the same `id`, and no other group of the job has it.
  Group(std::shared_ptr<Job> job, uint64_t id, const std::vector<int>& job_ranks);
  ~Group() override;
  // Comes before any call. With `meet`, it returns only once all members have come. `parent` is
  // the group that this one is made from.
  void open(bool meet, const Group* parent = nullptr, bool by_shrink = false);
  // Waits for the queued calls and their callbacks, and tells the others that no more will come.
  void leave();

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(lines_.job_ranks.size()); }
  const std::shared_ptr<Job>& job() const { return job_; }
  const std::vector<int>& job_ranks() const { return lines_.job_ranks; }
  const Member& member(int rank) const { return job_->members()[lines_.job_ranks[rank]]; }
  bool shares_host(int peer) const { return member(peer).host == member(rank_).host; }
  bool shares_process(int peer) const { return member(peer).process == member(rank_).process; }
  const Hosts& hosts() const { return hosts_; }
  bool on_one_host() const { return hosts_.count() == 1; }
  // Where the hosts are tiered: the ranks of this one. They share this group's health and threads.
  Group& local() const { return *local_; }
  // A rank's number in the communicator, for errors.
  int name_of(int rank) const { return names_[rank]; }
  const Settings& settings() const { return job_->settings(); }
  const Choices& choices() const { return choices_; }
  const Log& log() const { return log_; }
  const std::shared_ptr<Health>& health() const { return health_; }
  const std::shared_ptr<Notifier>& notifier() const { return notifier_; }
  Progress& progress() const { return *progress_; }
  int stripes() const { return network_.most_stripes(); }
  // The PCI bus IDs of the cards that this rank leaves by. Stripe s takes number s, in a circle.
  std::vector<std::string> card_bus_ids() const;
  // Sends and receives have transports of their own, so that they never hold up a collective.
  Mesh& pair_mesh() { return *pair_mesh_; }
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
  Group(std::shared_ptr<Job> job, Line line, const std::vector<int>& job_ranks, const Group* whole);
  std::unique_ptr<Mesh> make_mesh(uint64_t purpose, int stripe) const;
  int count_stripes() const;
  void set_up(const Call& call);
  std::unique_ptr<Transport> connect_own_transport(const Call& call);
  void run_now(const Call& call, const Plan& plan);
  void gather_bytes(const Call& call, const void* own, void* all, size_t bytes);

  void within(const Call& call, const Plan& plan) override { local_->run(call, plan); }
  void between(const Call& call, const Plan& plan) override { network_.run(call, plan); }
  void copy(std::byte* to, const std::byte* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  std::byte* scratch(size_t bytes) override;

  std::shared_ptr<Job> job_;
  Lines lines_;
  int rank_;
  Hosts hosts_;
  Choices choices_{settings(), size(), hosts_.count()};
  std::vector<int> names_;
  Log log_;
  std::shared_ptr<Health> health_;
  bool is_open_ = false;
  std::shared_ptr<Notifier> notifier_;
  std::unique_ptr<Mesh> pair_mesh_;
  NetworkRoute network_;
  std::optional<MemoryRoute> memory_;
  std::unique_ptr<Group> local_;
  std::optional<Hierarchy> hierarchy_;
  std::vector<std::byte> scratch_;
  std::shared_ptr<Progress> progress_;
  uint64_t handovers_ = 0;
};

}  // namespace tutti
