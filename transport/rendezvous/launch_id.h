#pragma once

// Tells one start of a job from another, so that a rank left over from an earlier one cannot join.

#include <string>
#include <vector>

namespace tutti {

// What the launcher calls this start of the job. Empty if it does not say, or if the user numbered
// the ranks, who may then come from several launches.
struct LaunchId {
  std::string name;  // As in "Slurm job 12".
  // The launches of one series are in the order of their `numbers`, such as job, restart and step.
  std::string series{};
  std::vector<int> numbers{};
  // Each of torchrun's agents counts its own restarts, so the counts of two agents cannot be
  // compared. This is the agent's number.
  int agent = 0;

  bool admits(const LaunchId& other) const {
    if (name.empty() || other.name.empty()) return true;
    return series == other.series && (agent != other.agent || numbers == other.numbers);
  }
  bool is_later_than(const LaunchId& other) const {
    return series == other.series && agent == other.agent && numbers > other.numbers;
  }

  template <class Archive>
  void fields(Archive& archive) {
    archive(name, series, numbers, agent);
  }
};

}  // namespace tutti
