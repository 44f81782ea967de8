#include <set>

#include "tools/status/print.h"

namespace tutti::status {
namespace {

constexpr size_t kMaxRows = 40;  // Of each table. JSON has all.
constexpr size_t kMaxAlignedWidth = 32;

std::string describe_time(milliseconds time) {
  if (time < 1s) return fmt::format("{} ms", time.count());
  if (time < 2min) return fmt::format("{:.1f} s", static_cast<double>(time.count()) / 1000);
  return fmt::format("{} min {} s", time / 1min, time % 1min / 1s);
}

std::string brief(const RankSet& ranks) { return describe_ranks(ranks.list()); }

// A single rank has its host and process.
std::string labelled(const Answers& answers, const RankSet& ranks) {
  const std::string label = ranks.size() == 1 ? answers.labels.at(ranks.end() - 1) : "";
  return label.empty() ? brief(ranks) : fmt::format("{} ({})", brief(ranks), label);
}

using Rows = std::vector<std::pair<std::string, std::string>>;

// `omitted` rows have been left out already.
std::string format_table(const Rows& rows, size_t omitted = 0) {
  const auto shown = std::span(rows).first(std::min(rows.size(), kMaxRows));
  size_t width = 0;
  for (const auto& [left, right] : shown) width = std::max(width, left.size());
  std::string text;
  for (const auto& [left, right] : shown)
    text += fmt::format("  {:{}}   {}\n", left, std::min(width, kMaxAlignedWidth), right);
  omitted += rows.size() - shown.size();
  if (omitted > 0) text += fmt::format("  and {} more, which --json has\n", omitted);
  return text;
}

std::string describe_awaited(const RankRow& row) {
  if (row.waits_for.empty()) return "some rank";
  return (row.any_would_do ? "any rank, such as " : "") + brief(row.waits_for);
}

std::string describe_state(const RankRow& row) {
  const std::string call = row.is_in_other_job
                               ? row.call + " of another job"
                               : fmt::format("{} on communicator {}", row.call, row.communicator);
  switch (row.state) {
    case State::waiting:
      return fmt::format("waiting {} for {}, in {}", describe_time(row.time), describe_awaited(row),
                         call);
    case State::running:
      return "running " + call;
    case State::not_waiting:
      if (row.call.empty()) return "no communicator with other ranks is open";
      return fmt::format("not waiting; {} ago made {}", describe_time(row.time), call);
    case State::stopped:
      return "stopped, by a signal or a debugger";
    case State::no_answer:
      return "no answer: stopped, or cut off";
    case State::unreachable:
      return "unreachable";
    default:
      return "ended";
  }
}

// Of too many, those that the ranks' rows mention are shown first of all.
std::string describe_communicators(const JobReport& job) {
  const std::vector<CommunicatorRow>& all = job.overview.communicators;
  std::set<size_t> numbers;
  for (const RankRow& row : job.overview.rows) {
    if (row.communicator != 0) numbers.insert(row.communicator);
  }
  for (size_t next = 1; next <= all.size() && numbers.size() < kMaxRows; ++next)
    numbers.insert(next);
  Rows rows;
  for (const size_t number : numbers) {
    const CommunicatorRow& row = all[number - 1];
    std::string state = fmt::format("{} call{}", row.calls, row.calls == 1 ? "" : "s");
    if (job.rates && job.rates->groups.contains(row.group)) {
      const Rates::OfGroup& rates = job.rates->groups.at(row.group);
      state += fmt::format(", {:.1f} calls/s, {:.3f} MB/s", rates.calls_per_second,
                           rates.bytes_per_second / 1e6);
    }
    if (!row.error.empty()) state += "; failed: " + row.error;
    rows.emplace_back(fmt::format("{}: {}", number, brief(row.members)), state);
  }
  return format_table(rows, all.size() - rows.size());
}

std::string describe_verdict(const JobReport& job) {
  const Overview& overview = job.overview;
  const auto name = [&](const RankSet& ranks) { return labelled(*job.answers, ranks); };
  std::string text;
  if (!overview.culprits.empty())
    text += fmt::format("The waits lead to {}.\n", name(overview.culprits));
  for (const RankRow& row : overview.rows) {
    if (row.state != State::no_answer || !row.ranks.intersects(overview.culprits)) continue;
    text += fmt::format("But {} may be healthy, behind a dead link. Ask there, or again later.\n",
                        brief(row.ranks & overview.culprits));
  }
  if (!overview.behind_on_stream.empty()) {
    text += fmt::format(
        "On {} the awaited call is issued, but not running: its graph was not replayed, or other "
        "work is ahead of it on the stream.\n",
        brief(overview.behind_on_stream));
  }
  if (!overview.cycle.empty())
    text += fmt::format("There is a cycle of waits among {}.\n", name(overview.cycle));
  if (!overview.stuck_in_call.empty()) {
    text += fmt::format(
        "No data moves among {}, though they are in the same call. Suspect the network, or a "
        "GPU.\n",
        brief(overview.stuck_in_call));
  }
  if (job.rates && job.rates->straggler) {
    const Rates::Straggler& straggler = *job.rates->straggler;
    text += fmt::format(
        "The straggler is {}: it waits {:.0f}% of the time, and the others {:.0f}%.\n",
        name({straggler.rank}), 100 * straggler.own_share, 100 * straggler.others_share);
  }
  if (!text.empty()) return text;
  if (overview.has_long_wait) return "The waits lead to no one rank.\n";
  return "No rank that answered has waited long.\n";
}

std::string describe_job(const JobReport& job) {
  const Answers& answers = *job.answers;
  const std::string title = fmt::format("Job {:08x}: {} ranks", answers.job, answers.size());
  Rows rows;
  for (const RankRow& row : job.overview.rows) {
    if (row.state != State::no_answer || !answers.answered.empty())
      rows.emplace_back(labelled(answers, row.ranks), describe_state(row));
  }
  if (answers.answered.empty()) {
    return fmt::format(
        "{}\n{}No rank on this host answers. Ask on another host, if the job has one.\n", title,
        format_table(rows));
  }
  return fmt::format("{} on {} host{}\nCommunicators\n{}Ranks\n{}{}", title, answers.hosts,
                     answers.hosts == 1 ? "" : "s", describe_communicators(job), format_table(rows),
                     describe_verdict(job));
}

}  // namespace

std::string to_text(const std::vector<JobReport>& jobs) {
  std::string text;
  for (const JobReport& job : jobs) text += (text.empty() ? "" : "\n") + describe_job(job);
  return text;
}

std::string to_text(const LocalJobs& jobs) {
  if (jobs.empty()) return "This user has no job with several ranks on this host.\n";
  std::string text;
  for (const auto& [id, names] : jobs) {
    RankSet ranks;
    for (const StatusName& name : names) ranks.insert(name.rank);
    const auto seen = std::find_if(names.begin(), names.end(),
                                   [](const LocalRank& name) { return name.local_pid != 0; });
    text += fmt::format("Job {:08x}: {} ranks, {} here", id, names[0].size, brief(ranks));
    text += seen == names.end()
                ? ", in other containers\n"
                : fmt::format(". Rank {} is pid {}, {}\n", seen->rank, seen->local_pid,
                              in_quotes(command_of(seen->local_pid)));
  }
  return text;
}

}  // namespace tutti::status
