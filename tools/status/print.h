#pragma once

// The output of tutti-status, as text and as JSON.

#include "tools/status/client.h"
#include "tools/status/overview.h"

namespace tutti::status {

struct JobReport {
  const Answers* answers;
  Overview overview;
  std::optional<Rates> rates{};
};

std::string to_text(const std::vector<JobReport>& jobs);
std::string to_text(const LocalJobs& jobs);
// Each on one line.
std::string to_json(const std::vector<JobReport>& jobs);
std::string to_json(const LocalJobs& jobs);

}  // namespace tutti::status
