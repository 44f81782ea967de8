#pragma once

#include <deque>
#include <memory>

#include "collective/health/health.h"
#include "collective/health/regroup.h"
#include "core/log.h"

namespace tutti {

// The monitor's work for one group: turns stalls into questions, and answers into failures.
class Watch {
 public:
  // `labels` has an entry for each rank.
  Watch(std::shared_ptr<Health> health, int rank, const std::vector<std::string>& labels, Log log,
        const Tell& tell);

  void hear(const Notice& notice);
  void lose(int rank, Fate fate, const std::string& cause);
  void tick();
  // This rank is leaving the group.
  void close();

  // Fails the group, if need be. The outcome comes with a later tick.
  void begin_shrinking(int rivals);
  void stop_shrinking(const Error& reason) { regroup_.withdraw(reason, tell_); }
  const std::optional<Regroup::Outcome>& shrunk() const { return regroup_.outcome(); }

 private:
  struct Query {
    uint64_t sequence;
    uint64_t stamp;
  };
  struct Census {
    uint64_t sequence;
    Deadline end;
    uint64_t reported = 0;  // This rank's latest call when it last answered.
    bool predates_a_loss = false;
  };

  struct Parting {
    int rank;
    uint64_t sequence;
    Deadline since;
  };

  void examine(const Stall& stall);
  bool wants_census(const Stall& stall, const std::optional<Call>& call);
  void compare_queries();
  void call_census(uint64_t sequence);
  void join_census(uint64_t sequence);
  void report(uint64_t sequence, bool closed);
  void conclude();
  void judge(const Stall& stall, bool reports_are_current);
  void follow_parting();
  void announce_failure();

  std::shared_ptr<Health> health_;
  Recorder& recorder_;
  int rank_;
  Log log_;
  Tell tell_;
  std::vector<Witness> witnesses_;
  std::vector<Stall> stalls_;
  std::deque<Query> queries_;  // Recent ones, this rank's too.
  std::optional<Census> census_;
  std::optional<Parting> parting_;
  Deadline next_routine_census_{};
  std::optional<uint64_t> warned_;  // The call that the last warning was about.
  bool failure_is_known_ = false;
  Regroup regroup_;
};

}  // namespace tutti
