#pragma once

// The state that flooding replicates.

#include <functional>
#include <list>
#include <map>

#include "collective/health/statement.h"
#include "core/wire.h"

namespace tutti {

// The statements that one monitor has received or made. Each change gets the next version number,
// so a link needs no send queue, only the last version that it carried. A stopped neighbour thus
// costs no memory, and a new link catches up from version 0.
class StatementTable {
 public:
  struct Entry {
    Statement statement;
    int source;  // The neighbour that brought the payload, or this rank.
    uint64_t version = 0;
    Deadline changed{};
    bool is_queued = false;  // In `updates_`.
  };

  explicit StatementTable(int job_size) : job_size_(job_size) {}

  // Returns whether the statement changed the table.
  bool merge(const Statement& statement, int source, Deadline now);
  // The next entry that has changed since it was last returned, or null.
  const Entry* take_update();
  bool has_updates() const { return !updates_.empty(); }
  const Entry* find(const Statement::Key& key) const;
  // Queues all of a group's entries as updates again.
  void replay(uint64_t group);

  uint64_t version() const { return version_; }
  // Writes a count, and then the statements that have changed after `version`.
  void write_since(uint64_t version, Writer& writer) const;

  // Drops entries that are too old, and the oldest while the table is over its memory budget. Keeps
  // any that `is_needed`.
  void expire(Deadline now, const std::function<bool(const Statement&)>& is_needed);

 private:
  using Entries = std::list<Entry>;

  static size_t cost(const Statement& statement);
  void queue_update(Entry& entry);

  int job_size_;
  Entries entries_;  // In order of version.
  std::map<Statement::Key, Entries::iterator> index_;
  std::list<Entry*> updates_;
  uint64_t version_ = 0;
  size_t bytes_ = 0;
  size_t bytes_after_expiry_ = 0;
  Deadline next_expiry_{};
};

}  // namespace tutti
