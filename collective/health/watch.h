#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "collective/health/verdict.h"
#include "core/log.h"

namespace tutti {

// What monitors tell each other.
struct Notice {
  enum class Kind : uint8_t {
    query,    // I am waiting in call `sequence`, with this `stamp`. Do you have another?
    census,   // Everybody report on call `sequence`.
    report,   // The answer, or, with `report.closed`, a rank's last word.
    failure,  // The group has failed.
    lost,     // The link to job rank `rank` broke. This one belongs to no group.
  };
  Kind kind = Kind::query;
  uint64_t group = 0;
  int rank = 0;  // The sender, in the group.
  uint64_t sequence = 0;
  uint64_t stamp = 0;
  Report report{};
  ErrorCode code = ErrorCode::system;
  std::string message{};
  std::vector<int> ranks{};

  template <class Archive>
  void fields(Archive& archive) {
    archive(kind, group, rank, sequence, stamp, report, code, message, ranks);
  }
};

// The monitor's work for one group: turns stalls into questions, and answers into failures.
class Watch {
 public:
  using Tell = std::function<void(const Notice&)>;

  // `labels` has an entry for each rank. `tell` reaches all the others.
  Watch(std::shared_ptr<Health> health, int rank, const std::vector<std::string>& labels, Log log,
        Tell tell);

  void hear(const Notice& notice);
  void lose(int rank);
  void tick();
  // This rank is leaving the group.
  void close();

 private:
  struct Query {
    uint64_t sequence;
    uint64_t stamp;
  };
  struct Census {
    uint64_t sequence;
    Deadline end;
    uint64_t reported = 0;  // This rank's latest call when it last answered.
  };

  void examine(const Stall& stall);
  bool blame_the_departed(const Stall& stall);
  void compare_queries();
  void call_census(uint64_t sequence);
  void join_census(uint64_t sequence);
  void report(uint64_t sequence, bool closed);
  void conclude();
  void announce_failure();
  void tell(Notice notice);
  bool has_closed(int rank) const {
    return witnesses_[rank].report && witnesses_[rank].report->closed;
  }

  std::shared_ptr<Health> health_;
  int rank_;
  Log log_;
  Tell tell_;
  std::vector<Witness> witnesses_;
  std::vector<int> lost_;
  std::vector<Stall> stalls_;
  std::deque<Query> queries_;  // Recent ones, this rank's too.
  std::optional<Census> census_;
  std::optional<uint64_t> warned_;  // The call that the last warning was about.
  bool failure_is_known_ = false;
};

}  // namespace tutti
