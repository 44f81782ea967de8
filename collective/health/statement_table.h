#pragma once

#include <functional>
#include <list>
#include <map>

#include "collective/health/statement.h"
#include "core/wire.h"

namespace tutti {

// The statements that one monitor has heard or made. Each change gets a version, so all that a link
// needs is the last version that it has carried: a new link, or one to a stopped rank, has no
// queue.
class StatementTable {
 public:
  struct Entry {
    Statement statement;
    int source;  // The neighbour that brought the payload, or this rank.
    uint64_t version = 0;
    Deadline changed{};
    bool is_queued = false;
  };

  explicit StatementTable(int job_size) : job_size_(job_size) {}

  // Returns whether it added anything.
  bool merge(const Statement& statement, int source, Deadline now);
  // The next entry that has changed since it was last returned.
  const Entry* take_update();
  bool has_updates() const { return !updates_.empty(); }
  const Entry* find(const Statement::Key& key) const;
  // Makes all that is known of a group news again.
  void replay(uint64_t group);

  uint64_t version() const { return version_; }
  // Writes the statements that have changed after `version`, with their number in front.
  void write_since(uint64_t version, Writer& writer) const;

  // Drops old entries, and the oldest while there are too many, but none that `is_needed`.
  void expire(Deadline now, const std::function<bool(const Statement&)>& is_needed);
  size_t size() const { return entries_.size(); }

 private:
  using Entries = std::list<Entry>;

  static size_t cost(const Statement& statement);
  void queue_update(Entry& entry);

  int job_size_;
  Entries entries_;  // By version.
  std::map<Statement::Key, Entries::iterator> index_;
  std::list<Entry*> updates_;
  uint64_t version_ = 0;
  size_t bytes_ = 0;
  size_t bytes_after_expiry_ = 0;
  Deadline next_expiry_{};
};

}  // namespace tutti
