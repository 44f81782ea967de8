#pragma once

// A status round gathers every rank's state at one rank, the root, for diagnosis.
//
// The root floods a StatusRequest. Every rank of the job reports whom it waits for, and the group's
// members add their last calls. The reports travel back along the links that brought the request,
// and merge on the way. An attempt ends when all needed ranks have answered, or when no further
// rank has for a response timeout. A stopped rank also blocks the reports routed through it, so the
// root may retry, over a new tree, before it treats a silent rank as stopped.

#include "collective/health/diagnosis.h"

namespace tutti {

// The root's state for one round. The Watchdog drives it.
class StatusRound {
 public:
  enum class Purpose : uint8_t {
    routine,   // A wait looks suspicious, but may well be harmless.
    warning,   // A wait has lasted long enough to be logged.
    mismatch,  // Signatures differ, a rank closed the group early, or a connection broke.
    deadline,  // A wait has timed out.
  };

  // `losses` is the number of ranks that are known to be lost as the round starts.
  StatusRound(Purpose purpose, uint64_t sequence, int peer, int losses)
      : purpose_(purpose), request_{sequence, peer, purpose == Purpose::warning}, losses_(losses) {}

  // An urgent round replaces one that is not, and has a rate limit of its own.
  static bool is_urgent(Purpose purpose) { return purpose >= Purpose::mismatch; }
  Purpose purpose() const { return purpose_; }
  uint64_t sequence() const { return request_.sequence; }
  Deadline start() const { return start_; }
  int losses_at_start() const { return losses_; }
  const std::map<int, RankStatus>& answers() const { return answers_; }

  // Returns the request to publish, as round `number` of `group`.
  Statement start_attempt(uint64_t group, uint64_t number, int root, Deadline now);
  bool is_current(const Statement::Key& key) const { return key == key_; }
  void handle(const Reports& reports, const Membership& members, Deadline now);

  // The ranks whose answers are needed and have not arrived.
  RankSet find_missing(const RankSet& members, const RankSet& outer_ranks,
                       const RankSet& departed) const;
  bool is_any_behind() const { return !behind_.empty(); }
  // Whether any answer has arrived since the last call.
  bool take_new_answers() { return std::exchange(has_new_answers_, false); }
  Clock::duration quiet_for(Deadline now) const { return now - last_activity_; }
  bool has_attempts_left() const;

 private:
  Purpose purpose_;
  StatusRequest request_;
  int losses_;
  Statement::Key key_;
  uint64_t first_number_ = 0;
  int attempts_ = 0;
  Deadline start_{};
  Deadline last_activity_{};
  bool has_new_answers_ = false;
  std::map<int, RankStatus> answers_;
  RankSet answered_;
  RankSet awaited_;  // Ranks that some answer says it waits for.
  RankSet behind_;   // Members that have yet to make the call.
};

}  // namespace tutti
