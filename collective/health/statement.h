#pragma once

// What the ranks' monitors tell each other. All rank numbers here are the job's.

#include <memory>

#include "collective/health/membership.h"
#include "collective/health/recorder.h"
#include "core/types.h"

namespace tutti {

// What a statement says of its `ranks`, and what its key's `number` and `detail` are.
enum class Topic : uint64_t {
  // About the job, with no group.
  dead,         // They take no connection any more. The payload says how that showed.
  proven_dead,  // They have ended, and all that they said before has been passed on.
  culprit,      // They are dead, and a call has failed for want of them.
  unreachable,  // The host numbered `number` cannot reach them, so they may be running still.

  query,    // Somebody waits in call `number`, whose signature is `detail`. Does any have another?
  round,    // Everybody report to the rank in `priority`. `detail` is 1 if it is urgent.
  failure,  // The group has failed.
  closed,   // They have left the group. The payload is a Closure.
  paused,   // They have gone to shrink group `detail`, after this group's call `number`.

  joined,     // They are shrinking the group. The payload is the Failure that made them.
  vote,       // They would go on without the ranks in the payload. `number` is the first group of
  decision,   // the shrink, and `detail` tells the payloads apart. A decision is a unanimous vote.
  withdrawn,  // They will not be among those that go on.
};

// Equal statements of many ranks merge into one, so a job sends few however large it is.
struct Statement {
  struct Key {
    uint64_t group = 0;
    Topic topic = Topic::dead;
    uint64_t number = 0;
    uint64_t detail = 0;
    auto operator<=>(const Key&) const = default;  // NOLINT(modernize-use-nullptr)
  };

  Key key;
  RankSet ranks{};        // Merged by union.
  std::string payload{};  // That of the lowest `priority`, or else of the first to arrive.
  int32_t priority = 0;
  uint8_t hops = 0;

  template <class Archive>
  void fields(Archive& archive) {
    archive(key, ranks, payload, priority, hops);
  }
};

// A rank's last calls in a group.
struct History {
  static constexpr uint64_t kCalls = 16;

  uint64_t latest = 0;
  std::vector<Call> calls{};  // Up to the one in question.
  std::vector<P2pRecord> p2p_records{};

  static History of(const Recorder& recorder, uint64_t sequence);
  const Call* find(uint64_t sequence) const;

  template <class Archive>
  void fields(Archive& archive) {
    archive(latest, calls, p2p_records);
  }
};

// The last word of ranks that leave a group.
struct CloseInfo {
  History history;
  bool has_cause = false;  // They leave because of another group's failure.
  Failure cause{};

  template <class Archive>
  void fields(Archive& archive) {
    archive(history, has_cause, cause);
  }
};

// What the root of a status round asks about.
struct StatusRequest {
  uint64_t sequence = 0;
  int32_t peer = -1;  // It adds its last sends and receives, as the root does.
  int32_t warns = 0;  // The root is about to log a warning, so nobody else need.
};

// One rank's answer.
struct Report {
  static constexpr int32_t kAnybody = -1;
  static constexpr int32_t kNobody = -2;

  int32_t rank = 0;
  int32_t waits_for = kNobody;  // In any of its groups.
  uint32_t waited_ms = 0;
  int32_t is_stuck_closing = 0;  // It is closing the group in question, and the wait is in that.
};

// The answers of some ranks, on their way up the tree.
struct Reports {
  struct Bundle {
    std::string history;  // Encoded, and the same for them all. Empty outside the group.
    std::vector<Report> reports;

    template <class Archive>
    void fields(Archive& archive) {
      archive(history, reports);
    }
  };

  Statement::Key round;
  int32_t root = 0;
  uint8_t hops = 0;
  std::vector<Bundle> bundles{};

  void add(Reports more);

  template <class Archive>
  void fields(Archive& archive) {
    archive(round, root, hops, bundles);
  }
};

}  // namespace tutti
