#pragma once

// What the ranks of one job have said in a survey. All rank numbers are the job's.

#include <map>

#include "collective/health/status_server.h"

namespace tutti::status {

struct Answers {
  struct Group {
    int depth = 0;
    RankSet members;
  };
  struct Counters {
    survey::Counters counters;
    uint32_t waited_ms = 0;
  };
  struct Wait {
    survey::Wait wait;
    RankSet peers;  // Those that the rank is known to wait for.
    milliseconds waited{};
  };
  struct Rank {
    survey::LastCall last_call;
    milliseconds idle{};
    std::map<uint64_t, Counters> groups;
    std::vector<Wait> waits;
  };

  int size() const { return static_cast<int>(labels.size()); }
  // Throws if the rank has another version of the messages.
  void add_greeting(std::string_view frame);
  // A rank that has answered before is left as it is.
  void add(const Reports& reports);

  uint32_t job = 0;
  std::vector<std::string> labels{};  // Empty until some rank has greeted.
  int hosts = 0;
  RankSet dead{};
  RankSet unreachable{};
  RankSet stopped{};  // Known only of ranks on this host.
  RankSet answered{};
  std::map<uint64_t, Group> groups{};
  std::map<int, Rank> ranks{};
  Deadline time{};
};

}  // namespace tutti::status
