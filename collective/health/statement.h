#pragma once

// The monitors' messages. A Statement is a fact that is flooded to every rank; Reports are the
// answers of a status round, and travel to one rank. All rank numbers here are the job's.

#include <memory>

#include "collective/health/membership.h"
#include "collective/health/recorder.h"
#include "core/types.h"

namespace tutti {

// What a statement says about its `ranks` ("they" below), and what its key's `number` and `detail`
// mean. The order matters: code tells the topics about the job by comparing with `unreachable`.
enum class Topic : uint64_t {
  // About the job, with no group.
  dead,         // They refuse connections. The payload, if any, says how that was detected.
  proven_dead,  // They have exited, and every statement that they made has been passed on.
  culprit,      // They are dead, and their death has failed a call.
  unreachable,  // The host numbered `number` cannot reach them, so they may be running still.

  // About a group.
  query,    // Some rank waits in call `number` with signature `detail`. Members compare theirs.
  round,    // Everybody report to the rank in `priority`. `detail` is 1 if it is urgent.
  failure,  // The group has failed. The payload is the Failure.
  closed,   // They have closed the group. The payload is a CloseInfo.
  paused,   // They are shrinking group `detail`, and stop here after call `number`.

  // About a group's shrink. In a vote or a decision, `number` is the first group of the
  // ShrinkChain, and `detail` is a hash of the payload.
  joined,     // They have called shrink. The payload is the Failure that caused it.
  vote,       // They propose to continue without the ranks in the payload.
  decision,   // They have seen that vote become unanimous.
  withdrawn,  // They will not be among the survivors.

  survey,  // With no group: everybody answer survey `number` of rank `detail`. See survey.h.
};

// A fact about some ranks. Statements with the same key merge into one, so N ranks that say the
// same thing cost one table entry, not N.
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
  std::string payload{};  // A merge keeps that of the lowest `priority`; on a tie, the first.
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
  std::vector<Call> calls{};  // At most kCalls, ending at the call in question.
  std::vector<P2pRecord> p2p_records{};

  // The calls up to `sequence`, or up to the latest if the rank has not got that far.
  static History of(const Recorder& recorder, uint64_t sequence);
  const Call* find(uint64_t sequence) const;

  template <class Archive>
  void fields(Archive& archive) {
    archive(latest, calls, p2p_records);
  }
};

// What ranks publish when they close a group, since they can report no history afterwards.
struct CloseInfo {
  History history;
  bool has_cause = false;  // They close it because of another group's failure.
  Failure cause{};

  template <class Archive>
  void fields(Archive& archive) {
    archive(history, has_cause, cause);
  }
};

// What the root of a status round asks about.
struct StatusRequest {
  uint64_t sequence = 0;
  int32_t peer = -1;  // This rank and the root add their last sends and receives.
  int32_t warns = 0;  // The root will log a warning about the call, so other ranks need not.
};

// One rank's answer in a status round: its longest wait.
struct Report {
  static constexpr int32_t kAnybody = -1;  // It waits, but not for one known rank.
  static constexpr int32_t kNobody = -2;

  int32_t rank = 0;
  int32_t waits_for = kNobody;  // In any of its groups.
  uint32_t waited_ms = 0;
  int32_t is_stuck_closing = 0;  // See Watchdog::is_stuck_closing. The wait is then that one.
};

// For Report::waited_ms.
inline uint32_t to_ms(Clock::duration time) {
  return static_cast<uint32_t>(std::min<int64_t>(time / 1ms, UINT32_MAX));
}

// The answers of some ranks, merged on their way up the tree to the round's root.
struct Reports {
  // Ranks with equal histories share one copy, which keeps the answers of a large job small.
  struct Bundle {
    // An encoded History, empty for ranks without the group open. Or an entry of a survey.
    std::string history;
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
