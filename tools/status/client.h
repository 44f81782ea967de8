#pragma once

// Finds the ranks on this host, and asks them about their job.

#include "tools/status/answers.h"

namespace tutti::status {

struct LocalRank : StatusName {
  pid_t local_pid =
      0;  // As this process sees it. 0 if it is in a container that this one is not above.
};

// This user's ranks in this network namespace, by job. No rank is asked.
using LocalJobs = std::map<uint32_t, std::vector<LocalRank>>;
LocalJobs find_local_jobs();
// Those with a rank in this process, which comes first. Throws if there is none.
LocalJobs find_jobs_of(pid_t pid);

// By a signal or by a debugger.
bool is_stopped(pid_t pid);
// The start of a process's command line.
std::string command_of(pid_t pid);

// Asks the first of `ranks`, which are one job's, and the others if it is stopped or slow.
Answers ask(const std::vector<LocalRank>& ranks);

}  // namespace tutti::status
