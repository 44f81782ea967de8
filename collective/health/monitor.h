#pragma once

#include "collective/health/overlay.h"
#include "collective/health/watchdog.h"

namespace tutti {

// One rank's monitor, for all its groups. It has no thread, clock or socket of its own:
// MonitorThread gives it real ones, and the tests simulated ones. Not thread-safe.
//
// Its deadlines count only the time for which it is stepped, so a job that is suspended as a whole
// misses none.
class Monitor final : private Publisher {
 public:
  Monitor(int rank, std::shared_ptr<const JobLayout> layout, MonitorNetwork& network, Log log,
          MaybeAliveRule maybe_alive_rule = find_maybe_alive);

  // Does what is due, and returns how long it may rest unless the network or a Health has news.
  Clock::duration step(Deadline real_time);
  // A neighbour that the job's start still waits for.
  std::optional<int> find_missing_neighbour() const;
  size_t count_statements() const { return table_.size(); }

  // Each of these tells the other ranks at once, or else at the next step.
  void watch(std::shared_ptr<Health> health, uint64_t parent, bool by_shrink);
  void unwatch(const Health& health);
  void fail_all(const Error& error);
  // This rank is leaving the job.
  void leave();

  // Fails the group with the last error that the program was thrown in another, if it has made no
  // call here since. That error is why it now shrinks this one.
  void pass_on_last_error(const Health& health);
  // Fails the group, if need be. The outcome comes with a later step.
  void begin_shrink(const Health& health, const std::shared_ptr<ShrinkChain>& chain);
  const std::optional<ShrinkAgreement::Outcome>& shrink_outcome(const Health& health);
  void withdraw(const Health& health, const Failure& reason);

 private:
  struct Group {
    Group(const Watchdog::Context& context, std::shared_ptr<Health> health, Ancestry ancestry)
        : watchdog(context, std::move(health), std::move(ancestry)) {}

    Watchdog watchdog;
    uint64_t throw_count = 0;
    // The last error that was thrown in another group, and how many calls this one had made by
    // then.
    std::shared_ptr<const Failure> last_error;
    uint64_t calls_before_error = 0;
  };
  // A round that this rank answers, and answers again if it makes the call meanwhile.
  struct OpenRequest {
    StatusRequest request;
    int root;
    Deadline until;
    std::optional<uint64_t> reported;
  };

  void publish(const Statement& statement) override;
  void handle_updates();
  void handle(const Statement& statement);
  void tick_groups();
  void answer_rounds();
  void update_longest_wait();
  Report report_of(const Watchdog& watchdog, const Stall& stall) const;
  Reports::Bundle make_report(uint64_t group, const OpenRequest& open) const;
  void flush();
  bool is_needed(const Statement& statement) const;
  void track_thrown_errors();
  std::optional<Failure> last_error_for(const Health& health);
  Watchdog& watchdog_of(const Health& health) { return groups_.at(health.group()).watchdog; }

  JobView job_;
  StatementTable table_;
  Overlay overlay_;
  Watchdog::Context context_;
  RunningClock clock_;
  Deadline now_{};
  Report longest_wait_{job_.rank};
  Deadline longest_wait_seen_{};
  bool has_own_update_ = false;
  std::map<uint64_t, Group> groups_;
  std::map<Statement::Key, OpenRequest> open_requests_;
};

}  // namespace tutti
