#include "collective/health/statement_table.h"

namespace tutti {
namespace {

// How long an unchanged entry is kept, for the sake of ranks that have yet to open its group.
constexpr auto kRetention = 1min;
// The table's memory budget. It grows with the job, as the sets of ranks do.
constexpr size_t kBaseBudget = 1 * kMiB;
constexpr size_t kBudgetPerRank = 64;
// An estimate of an entry's fixed size, with its list and map nodes.
constexpr size_t kEntryOverhead = 256;
// Expiry scans the table, so it runs only this often, or after growth by a quarter of the budget.
constexpr auto kExpiryPeriod = 1s;

}  // namespace

size_t StatementTable::cost(const Statement& statement) {
  return kEntryOverhead + statement.payload.size() + statement.ranks.words().size_bytes();
}

void StatementTable::queue_update(Entry& entry) {
  if (!std::exchange(entry.is_queued, true)) updates_.push_back(&entry);
}

bool StatementTable::merge(const Statement& statement, int source, Deadline now) {
  // The hop limit stops a statement from circulating forever among tables that keep expiring it.
  if (statement.ranks.end() > static_cast<size_t>(job_size_) || statement.hops == UINT8_MAX)
    return false;
  const auto [found, is_new] = index_.try_emplace(statement.key);
  if (is_new) {
    found->second = entries_.insert(entries_.end(), {statement, source});
  } else {
    Statement& known = found->second->statement;
    const bool outranks = statement.priority < known.priority;
    if (!outranks && known.ranks.includes(statement.ranks)) return false;
    bytes_ -= cost(known);
    known.ranks |= statement.ranks;
    if (outranks) {
      known.payload = statement.payload;
      known.priority = statement.priority;
      found->second->source = source;
    }
    entries_.splice(entries_.end(), entries_, found->second);
  }
  Entry& entry = *found->second;
  entry.statement.hops =
      is_new ? statement.hops + 1 : std::min<int>(entry.statement.hops, statement.hops + 1);
  entry.version = ++version_;
  entry.changed = now;
  bytes_ += cost(entry.statement);
  queue_update(entry);
  return true;
}

const StatementTable::Entry* StatementTable::take_update() {
  if (updates_.empty()) return nullptr;
  Entry* entry = updates_.front();
  updates_.pop_front();
  entry->is_queued = false;
  return entry;
}

const StatementTable::Entry* StatementTable::find(const Statement::Key& key) const {
  const auto found = index_.find(key);
  return found == index_.end() ? nullptr : &*found->second;
}

void StatementTable::replay(uint64_t group) {
  for (auto next = index_.lower_bound({group}); next != index_.end() && next->first.group == group;
       ++next)
    queue_update(*next->second);
}

void StatementTable::write_since(uint64_t version, Writer& writer) const {
  auto first = entries_.end();
  uint32_t count = 0;
  for (; first != entries_.begin() && std::prev(first)->version > version; --first) ++count;
  writer(count);
  for (; first != entries_.end(); ++first) writer(first->statement);
}

void StatementTable::expire(Deadline now, const std::function<bool(const Statement&)>& is_needed) {
  const size_t budget = kBaseBudget + kBudgetPerRank * job_size_;
  if (now < next_expiry_ && bytes_ <= std::max(budget, bytes_after_expiry_) + budget / 4) return;
  next_expiry_ = now + kExpiryPeriod;
  for (auto entry = entries_.begin();
       entry != entries_.end() && (bytes_ > budget || now - entry->changed > kRetention);) {
    if (entry->is_queued || is_needed(entry->statement)) {
      ++entry;
      continue;
    }
    bytes_ -= cost(entry->statement);
    index_.erase(entry->statement.key);
    entry = entries_.erase(entry);
  }
  bytes_after_expiry_ = bytes_;
}

}  // namespace tutti
