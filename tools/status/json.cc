#include <nlohmann/json.hpp>

#include "tools/status/print.h"

namespace tutti::status {
namespace {

using Json = nlohmann::ordered_json;

// docs/status.md describes the format. Adding a member does not change the version.
constexpr int kJsonVersion = 1;

std::string dump(const Json& jobs) {
  const Json document{{"version", kJsonVersion}, {"jobs", jobs}};
  return document.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

Json communicators_of(const JobReport& job) {
  Json list = Json::array();
  for (const CommunicatorRow& row : job.overview.communicators) {
    Json one{{"number", list.size() + 1}, {"ranks", row.members.list()}, {"calls", row.calls}};
    if (!row.error.empty()) one["error"] = row.error;
    if (job.rates && job.rates->groups.contains(row.group)) {
      one["calls_per_second"] = job.rates->groups.at(row.group).calls_per_second;
      one["bytes_per_second"] = job.rates->groups.at(row.group).bytes_per_second;
    }
    list.push_back(std::move(one));
  }
  return list;
}

Json states_of(const JobReport& job) {
  constexpr std::array kStateNames{"waiting",   "running",     "not_waiting", "stopped",
                                   "no_answer", "unreachable", "ended"};
  Json list = Json::array();
  for (const RankRow& row : job.overview.rows) {
    Json one{{"ranks", row.ranks.list()},
             {"state", kStateNames.at(static_cast<size_t>(row.state))}};
    if (!row.call.empty()) {
      one["call"] = row.call;
      one["communicator"] = row.communicator != 0 ? Json(row.communicator) : Json();
      one["seconds"] = static_cast<double>(row.time.count()) / 1000;
    }
    if (row.state == State::waiting) one["waits_for"] = row.waits_for.list();
    list.push_back(std::move(one));
  }
  return list;
}

}  // namespace

std::string to_json(const std::vector<JobReport>& jobs) {
  Json list = Json::array();
  for (const JobReport& job : jobs) {
    Json one{{"id", fmt::format("{:08x}", job.answers->job)},
             {"size", job.answers->size()},
             {"communicators", communicators_of(job)},
             {"states", states_of(job)},
             {"waits_lead_to", job.overview.culprits.list()},
             {"behind_on_stream", job.overview.behind_on_stream.list()},
             {"stuck_in_call", job.overview.stuck_in_call.list()},
             {"cycle", job.overview.cycle.list()},
             {"labels", job.answers->labels}};
    if (job.rates)
      one["straggler"] = job.rates->straggler ? Json(job.rates->straggler->rank) : Json();
    list.push_back(std::move(one));
  }
  return dump(list);
}

std::string to_json(const LocalJobs& jobs) {
  Json list = Json::array();
  for (const auto& [id, names] : jobs) {
    Json ranks = Json::array();
    for (const LocalRank& name : names)
      ranks.push_back(
          {{"rank", name.rank}, {"pid", name.local_pid != 0 ? Json(name.local_pid) : Json()}});
    list.push_back({{"id", fmt::format("{:08x}", id)},
                    {"size", names[0].size},
                    {"command", command_of(names[0].local_pid)},
                    {"local_ranks", ranks}});
  }
  return dump(list);
}

}  // namespace tutti::status
