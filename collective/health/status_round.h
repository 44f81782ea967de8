#pragma once

#include "collective/health/diagnosis.h"

namespace tutti {

// A rank's inquiry into a wait: every rank of the job says what it waits for, and the group's
// members add their last calls. The answers climb a tree, and the rank that asked is its root.
//
// It ends when all have answered, or when the answers have stopped coming. Before it takes a rank
// for stopped, it asks again over new trees.
class StatusRound {
 public:
  enum class Purpose : uint8_t { routine, warning, mismatch, deadline };

  StatusRound(Purpose purpose, uint64_t sequence, int peer, int losses)
      : purpose_(purpose), request_{sequence, peer, purpose == Purpose::warning}, losses_(losses) {}

  static bool is_urgent(Purpose purpose) { return purpose >= Purpose::mismatch; }
  Purpose purpose() const { return purpose_; }
  uint64_t sequence() const { return request_.sequence; }
  Deadline start() const { return start_; }
  int losses_at_start() const { return losses_; }
  const std::map<int, RankStatus>& answers() const { return answers_; }

  // The statement for another attempt, as round `number` of `group`.
  Statement start_attempt(uint64_t group, uint64_t number, int root, Deadline now);
  bool is_current(const Statement::Key& key) const { return key == key_; }
  void handle(const Reports& reports, const Membership& members, Deadline now);

  // Whose answers it lacks.
  RankSet find_missing(const RankSet& members, const RankSet& outer_ranks,
                       const RankSet& departed) const;
  bool is_any_behind() const { return !behind_.empty(); }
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
  RankSet awaited_;
  RankSet behind_;  // Members that have yet to make the call.
};

}  // namespace tutti
