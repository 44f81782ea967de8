#include "tools/status/answers.h"

#include <set>

namespace tutti::status {

void Answers::add_greeting(std::string_view frame) {
  if (const auto version = decode<uint32_t>(frame); version != StatusGreeting::kVersion) {
    fail(ErrorCode::unsupported,
         "the job answers in version {} and this program reads version {}: use the tutti-status "
         "that came with the job's libtutti",
         version, StatusGreeting::kVersion);
  }
  auto greeting = decode<StatusGreeting>(frame);
  labels = std::move(greeting.layout.labels);
  hosts =
      static_cast<int>(std::set(greeting.layout.hosts.begin(), greeting.layout.hosts.end()).size());
  dead |= greeting.dead;
  unreachable |= greeting.unreachable;
}

void Answers::add(const Reports& reports) {
  const RankSet earlier = answered;
  for (const Reports::Bundle& bundle : reports.bundles) {
    Reader reader(bundle.history);
    // Reads the entry, and passes it on with each of the bundle's Reports.
    const auto for_each_rank = [&](auto entry, const auto& take) {
      reader(entry);
      for (const Report& report : bundle.reports) {
        if (report.rank < 0 || report.rank >= size() || report.waits_for >= size() ||
            earlier.contains(report.rank))
          continue;
        answered.insert(report.rank);
        take(ranks[report.rank], entry, report);
      }
    };
    switch (reader.read<survey::Kind>()) {
      case survey::Kind::members: {
        const auto members = reader.read<survey::Members>();
        groups[members.group] = {members.depth, members.as_set | RankSet(members.as_list)};
        break;
      }
      case survey::Kind::counters:
        for_each_rank(survey::Counters(), [](Rank& rank, const auto& entry, const Report& report) {
          rank.groups[entry.group] = {entry, report.waited_ms};
        });
        break;
      case survey::Kind::wait:
        for_each_rank(survey::Wait(), [](Rank& rank, const auto& entry, const Report& report) {
          RankSet peers;
          if (report.waits_for >= 0) peers.insert(report.waits_for);
          rank.waits.push_back({entry, peers, milliseconds(report.waited_ms)});
        });
        break;
      case survey::Kind::last_call:
        for_each_rank(survey::LastCall(), [](Rank& rank, const auto& entry, const Report& report) {
          rank.last_call = entry;
          rank.idle = milliseconds(report.waited_ms);
        });
    }
  }
}

}  // namespace tutti::status
