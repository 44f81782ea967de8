#pragma once

// The failure detector. Start here: this comment is the map of the folder.
//
// Each rank runs one monitor, apart from the data path, for all its groups (communicators). The
// monitors turn a hang into one error that names the ranks at fault:
//
// 1. Overlay (overlay.h). Each monitor is linked to about 2 log N others. Facts about the job,
//    called statements (statement.h), are flooded over those links.
// 2. Liveness (socket_network.h, job_view.h). A rank that refuses a new connection is dead. A host
//    that misses TCP's keepalives is unreachable. A stopped process is neither: its kernel answers.
// 3. Stalls (health.h). Whatever waits for another rank registers with its group's Health, which
//    the monitor samples at each tick.
// 4. Watchdog (watchdog.h). It fails a wait for a rank that has gone. For other long waits it
//    floods the call's signature, and starts a status round on a mismatch or a timeout.
// 5. Status round (status_round.h). Every rank reports its last calls and whom it waits for.
// 6. Diagnosis (diagnosis.h). Pure functions turn the reports into a Failure. That is flooded in
//    turn, and fails the group on every member.
// 7. Shrink (shrink_agreement.h). The members of a failed group vote on who survives.
//
// The monitors also answer tutti-status: see status_server.h and survey.h.

#include "collective/health/overlay.h"
#include "collective/health/survey.h"
#include "collective/health/watchdog.h"

namespace tutti {

// One rank's monitor, as a state machine with no thread, clock or socket of its own: MonitorThread
// supplies real ones, and the tests simulated ones. Not thread-safe.
//
// Deadlines count only the time during which the monitor is being stepped, so a job that is
// suspended as a whole misses none.
class Monitor final : private Publisher {
 public:
  Monitor(int rank, std::shared_ptr<const JobLayout> layout, MonitorNetwork& network, Log log,
          MaybeAliveRule maybe_alive_rule = find_maybe_alive);

  // Does all work that is due. Returns how long the caller may sleep, unless the network or a
  // Health wakes it earlier.
  Clock::duration step(Deadline real_time);
  // A neighbour that has not connected yet. Start-up waits until there is none.
  std::optional<int> find_missing_neighbour() const;

  // Starts watching a group that was made from group `parent` (0 for the job's first).
  void watch(std::shared_ptr<Health> health, uint64_t parent, bool by_shrink);
  // Tells the other ranks that this rank has closed the group, and stops watching it.
  void unwatch(const Health& health);
  void fail_all(const Error& error);
  // Announces this rank's exit from the job. The announcement is the monitor's last statement, so
  // it counts as proof of death.
  void leave();

  // Fails the group with the last error that any group threw to the program, if the program has
  // made no call on this group since. A shrink that follows then reports that error as its cause.
  void pass_on_last_error(const Health& health);
  // Fails the group if it is still healthy, and joins its shrink agreement. A later step sets the
  // outcome.
  void begin_shrink(const Health& health, const std::shared_ptr<ShrinkChain>& chain);
  const std::optional<ShrinkAgreement::Outcome>& shrink_outcome(const Health& health);
  // Tells the other ranks that this rank will not be among the survivors.
  void withdraw(const Health& health, const Failure& reason);

  const JobView& job() const { return job_; }
  // Asks every rank what it is doing. Returns the `number` in the round key of their answers.
  uint64_t begin_survey();
  std::vector<Reports> take_survey_answers() { return std::exchange(survey_answers_, {}); }
  // This rank's longest wait, if it is a long one.
  std::optional<survey::LabelledWait> find_long_wait() const;
  // Where this rank's answers get the waits of the process's other jobs.
  void set_other_waits(std::function<std::vector<survey::LabelledWait>()> source) {
    other_waits_ = std::move(source);
  }

 private:
  struct Group {
    Group(const Watchdog::Context& context, std::shared_ptr<Health> health, Ancestry ancestry)
        : watchdog(context, std::move(health), std::move(ancestry)) {}

    Watchdog watchdog;
    uint64_t throw_count = 0;  // Health::throw_count, when last read.
    // The last error that any group threw, and how many calls this group had made by then.
    std::shared_ptr<const Failure> last_error;
    uint64_t calls_before_error = 0;
    // Recorder::count_calls when it was last seen to change, and the time of that.
    uint64_t calls = 0;
    Deadline last_call{};
    Deadline shrink_began{};
  };
  // A status request that this rank answers. If the rank has not reached the call in question, it
  // answers again whenever it makes another call, until `until`.
  struct OpenRequest {
    StatusRequest request;
    int root;
    Deadline until;
    std::optional<uint64_t> reported;  // The call that the last answer had reached.
  };

  void publish(const Statement& statement) override;
  void handle_updates();
  void handle(const Statement& statement);
  void tick_groups();
  void answer_rounds();
  void answer_surveys();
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
  bool has_own_update_ = false;  // This rank has published something since the last flush.
  std::map<uint64_t, Group> groups_;
  std::map<Statement::Key, OpenRequest> open_requests_;

  uint64_t surveys_begun_ = 0;
  std::map<int, Statement::Key> open_surveys_;  // The latest of each root.
  std::vector<Reports> survey_answers_;
  std::function<std::vector<survey::LabelledWait>()> other_waits_;
};

}  // namespace tutti
