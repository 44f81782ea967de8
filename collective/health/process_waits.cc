#include "collective/health/process_waits.h"

namespace tutti {

struct ProcessWaits::Table {
  ForkGuard fork_guard;
  Table* of_parent;  // Only so that leak checkers can reach it.
  std::mutex mutex{};
  std::map<const ProcessWaits*, survey::LabelledWait> waits{};
};

// A forked child starts a table of its own, since a thread that it lacks may have held the mutex.
// No table is destroyed: monitors may outlive static destructors.
ProcessWaits::Table& ProcessWaits::table_of_this_process() {
  static std::atomic<Table*> current;  // Publishes the table.
  Table* known = current;
  if (known != nullptr && !known->fork_guard.is_inherited()) return *known;
  auto* fresh = new Table{{}, known};
  if (current.compare_exchange_strong(known, fresh)) return *fresh;
  delete fresh;
  return *known;
}

ProcessWaits::ProcessWaits(uint32_t job_id) : table_(table_of_this_process()), job_id_(job_id) {}

std::unique_ptr<ProcessWaits> ProcessWaits::while_connecting() {
  auto entry = std::make_unique<ProcessWaits>(0);
  entry->set_own(survey::LabelledWait{{0, survey::Wait::kUnnumbered, "connect"}, ""});
  return entry;
}

ProcessWaits::~ProcessWaits() { set_own(std::nullopt); }

void ProcessWaits::set_own(std::optional<survey::LabelledWait> wait) {
  if (!std::exchange(has_wait_, wait.has_value()) && !wait) return;
  const std::lock_guard lock(table_.mutex);
  table_.waits.erase(this);
  if (!wait) return;
  // The table knows only one peer, and another job knows nothing of this job's groups.
  wait->wait.group = mix(job_id_, wait->wait.group);
  wait->wait.needs_every_rank = false;
  wait->wait.is_in_other_job = true;
  table_.waits[this] = std::move(*wait);
  set_at_ = Clock::now();
}

std::vector<survey::LabelledWait> ProcessWaits::of_other_jobs() const {
  const std::lock_guard lock(table_.mutex);
  std::vector<survey::LabelledWait> waits;
  for (const auto& [owner, wait] : table_.waits) {
    if (owner->job_id_ == job_id_) continue;
    waits.emplace_back(wait).waited_ms += to_ms(Clock::now() - owner->set_at_);
  }
  return waits;
}

}  // namespace tutti
