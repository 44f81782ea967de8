#pragma once

// Lets the monitors of one process see each other's long waits. A process may be a rank of several
// jobs, and one that waits in one of them is not to blame for being late in another.

#include "collective/health/survey.h"

namespace tutti {

// An entry in the process's table: a monitor's, or that of a thread that is connecting.
class ProcessWaits {
 public:
  explicit ProcessWaits(uint32_t job_id);
  // Says, for as long as it lives, that the process is connecting to a further job.
  static std::unique_ptr<ProcessWaits> while_connecting();
  ProcessWaits(const ProcessWaits&) = delete;
  ProcessWaits& operator=(const ProcessWaits&) = delete;
  ~ProcessWaits();

  void set_own(std::optional<survey::LabelledWait> wait);
  std::vector<survey::LabelledWait> of_other_jobs() const;

 private:
  struct Table;
  static Table& table_of_this_process();

  Table& table_;
  uint32_t job_id_;
  bool has_wait_ = false;
  Deadline set_at_{};  // Guarded by the table's mutex.
};

}  // namespace tutti
