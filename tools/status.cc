// tutti-status: shows what every rank of a running job is doing, and whom they wait for.

#include <cmath>
#include <future>
#include <thread>

#include <CLI/CLI.hpp>

#include "core/settings.h"
#include "tools/status/print.h"

namespace tutti::status {
namespace {

// All at once, since each may take its time.
std::map<uint32_t, Answers> ask_each(const LocalJobs& jobs) {
  std::vector<std::future<Answers>> futures;
  for (const auto& [id, names] : jobs)
    futures.push_back(std::async(std::launch::async, ask, names));
  std::map<uint32_t, Answers> all;
  for (std::future<Answers>& future : futures) {
    Answers answers = future.get();
    all.emplace(answers.job, std::move(answers));
  }
  return all;
}

void print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0)
    fail_errno("write the output");
}

void show(const std::map<uint32_t, Answers>& now, const std::map<uint32_t, Answers>& before,
          bool as_json) {
  std::vector<JobReport> reports;
  for (const auto& [id, answers] : now) {
    reports.push_back({&answers, make_overview(answers)});
    if (before.contains(id)) reports.back().rates = find_rates(before.at(id), answers);
  }
  print(as_json ? to_json(reports) : (before.empty() ? "" : "\n") + to_text(reports));
}

int run(int argc, char** argv) {
  CLI::App app("Shows what every rank of a running job is doing, and whom they wait for.",
               "tutti-status");
  std::optional<std::string> pid;  // CLI11 would take a leading zero for octal.
  bool as_json = false;
  bool watches = false;
  double interval = 2;
  auto* pid_option =
      app.add_option("PID", pid, "Any rank of the job. Without it, lists your jobs on this host");
  app.add_flag("--json", as_json, "Print JSON, one line each time");
  auto* watch =
      app.add_flag("--watch", watches, "Repeat until the job ends, with rates and the straggler")
          ->needs(pid_option);
  app.add_option("--interval", interval, "Seconds between two looks (default: 2)")
      ->check(CLI::Range(0.1, 86400.0))
      ->check(
          [](const std::string& text) { return std::isnan(std::stod(text)) ? "not a number" : ""; })
      ->needs(watch);
  CLI11_PARSE(app, argc, argv);

  if (!pid) {
    print(as_json ? to_json(find_local_jobs()) : to_text(find_local_jobs()));
    return 0;
  }
  std::map<uint32_t, Answers> before;
  for (LocalJobs jobs = find_jobs_of(parse_integer("PID", *pid, 1, INT32_MAX)); !jobs.empty();) {
    std::map<uint32_t, Answers> now = ask_each(jobs);
    show(now, before, as_json);
    if (!watches) break;
    before = std::move(now);
    std::this_thread::sleep_for(std::chrono::duration<double>(interval));
    // Any of its ranks will do, so the job is followed after the given process has gone.
    jobs = find_local_jobs();
    std::erase_if(jobs, [&](const auto& job) { return !before.contains(job.first); });
  }
  return 0;
}

}  // namespace
}  // namespace tutti::status

int main(int argc, char** argv) {
  try {
    return tutti::status::run(argc, argv);
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
