#pragma once

// What the ranks' monitors tell each other, and what each knows of the others.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <tutti/error.h>

#include "collective/health/recorder.h"

namespace tutti {

enum class Fate : uint8_t {
  alive,
  gone,    // Its process has ended, perhaps with its work done.
  dead,    // Gone, and a call has failed for want of it.
  silent,  // Its host cannot be reached. It may be running still.
};

// A rank's answer to "what are you in?".
struct Report {
  static constexpr uint64_t kCalls = 16;
  static constexpr int kNobody = -2;

  uint64_t latest = 0;
  int waits_for = kNobody;  // -1: any rank.
  bool closing = false;
  bool closed = false;
  std::vector<Call> calls;  // Up to the one in question.
  std::vector<Errand> errands;

  template <class Archive>
  void fields(Archive& archive) {
    archive(latest, waits_for, closing, closed, calls, errands);
  }
};

struct Witness {
  std::string label;               // "node-b, pid 8812"
  std::optional<Report> report{};  // None from a rank that does not answer.
  Fate fate = Fate::alive;
  std::string cause{};  // Of its fate,
  Deadline since{};     // and when that, or its closing, became known.

  bool has_closed() const { return report && report->closed; }
  bool is_lost() const { return fate != Fate::alive && !has_closed(); }
};

struct Notice {
  enum class Kind : uint8_t {
    query,     // I am waiting in call `sequence`, with this `stamp`. Do you have another?
    census,    // Everybody report on call `sequence`.
    report,    // The answer, or, with `report.closed`, a rank's last word.
    failure,   // The group has failed.
    lost,      // The `fate` of `ranks`. Between monitors they are the job's, and there is no group.
    parting,   // The group has not failed, but I have left it after call `sequence`, to shrink it.
    proposal,  // I am shrinking, and would leave out `ranks`.
    decision,  // The survivors are all but `ranks`.
    withdrawal,  // I will not be one of them.
  };
  Kind kind = Kind::query;
  uint64_t group = 0;
  int rank = 0;  // The sender.
  uint64_t sequence = 0;
  uint64_t stamp = 0;
  Report report{};
  Fate fate = Fate::alive;
  ErrorCode code = ErrorCode::system;
  std::string message{};
  std::vector<int> ranks{};

  // Whether all the ranks that it names exist.
  bool fits(int size) const {
    const auto exists = [&](int one) { return one >= 0 && one < size; };
    return exists(rank) && report.waits_for < size &&
           std::all_of(ranks.begin(), ranks.end(), exists);
  }

  template <class Archive>
  void fields(Archive& archive) {
    archive(kind, group, rank, sequence, stamp, report, fate, code, message, ranks);
  }
};

// Reaches all the other ranks.
using Tell = std::function<void(Notice)>;

}  // namespace tutti
