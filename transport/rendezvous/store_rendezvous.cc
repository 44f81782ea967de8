// A rendezvous through a key-value Store, which may still hold an earlier job's entries.
//
//   1. Rank 0 publishes a random session number.
//   2. Each other rank publishes its payload with that number and a random nonce of its own.
//   3. Rank 0 gathers the entries of its session, and publishes them as one table.
//
// A rank may first read a stale session number, so it publishes again whenever the number changes,
// and accepts only a table that holds its own nonce. Every job uses the same keys, so the store
// does not grow. The number of store operations is linear in the ranks.

#include <thread>

#include "core/hash.h"
#include "core/wire.h"
#include "transport/rendezvous/rendezvous.h"

namespace tutti {
namespace {

struct Entry {
  uint64_t session = 0;
  uint64_t nonce = 0;
  int size = 0;
  std::string payload;

  template <class Archive>
  void fields(Archive& archive) {
    archive(session, nonce, size, payload);
  }
};

struct Table {
  std::vector<Entry> entries;
  BootstrapError error;

  template <class Archive>
  void fields(Archive& archive) {
    archive(entries, error);
  }
};

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(const BootstrapArgs& bootstrap, std::shared_ptr<Store> store)
      : bootstrap_(bootstrap), store_(std::move(store)) {}

  std::vector<std::string> exchange(const std::string& payload) override {
    ++round_;
    backoff_ = 200us;
    own_.payload = payload;
    const Table table = bootstrap_.rank == 0 ? gather_table() : await_table();
    table.error.throw_if_set();
    std::vector<std::string> payloads;
    for (const Entry& entry : table.entries) payloads.push_back(entry.payload);
    return payloads;
  }

 private:
  static constexpr const char* kSessionKey = "tutti-session";
  std::string entry_key(int rank) const { return fmt::format("tutti-{}-rank-{}", round_, rank); }
  std::string table_key() const { return fmt::format("tutti-{}-table", round_); }

  // A value that does not decode is left from an earlier job, and will be replaced.
  template <class T>
  std::optional<T> get(const std::string& key) {
    const auto value = store_->get(key);
    try {
      return value && value->size() <= kMaxGatheredBytes ? std::optional(decode<T>(*value))
                                                         : std::nullopt;
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  std::optional<Entry> entry_of(int rank) {
    auto entry = get<Entry>(entry_key(rank));
    return entry && entry->session == own_.session ? entry : std::nullopt;
  }

  // Sleeps between two polls of the store, longer each time. Returns false at the deadline.
  bool back_off() {
    for (const Deadline end = Clock::now() + backoff_;
         Clock::now() < end && !bootstrap_.deadline.is_over();)
      std::this_thread::sleep_until(std::min(end, Clock::now() + bootstrap_.deadline.next_sleep()));
    backoff_ = std::min<std::chrono::microseconds>(backoff_ * 3 / 2, 100ms + 1ms * bootstrap_.size);
    return !bootstrap_.deadline.is_over();
  }

  // Rank 0's side of an exchange.
  Table gather_table() {
    if (round_ == 1) store_->set(kSessionKey, encode(own_.session = own_.nonce));
    Table table{std::vector<Entry>(bootstrap_.size), {}};
    table.entries[0] = own_;
    std::vector<int> absent;
    for (int rank = 1; rank < bootstrap_.size; ++rank) {
      std::optional<Entry> entry;
      while (!(entry = entry_of(rank)) && absent.empty() && back_off()) {
      }
      if (!entry)
        absent.push_back(rank);
      else
        table.entries[rank] = *entry;
      if (entry && entry->size != bootstrap_.size)
        table.error = BootstrapError::wrong_size(bootstrap_, rank, entry->size);
    }
    if (!absent.empty() && table.error.code < 0)
      table.error = BootstrapError::timed_out(bootstrap_, absent);
    store_->set(table_key(), encode(table));
    return table;
  }

  // Also scales the polling interval to the store's latency and the size of the job: rank 0 reads
  // the entries one by one, so polling for its table much sooner would only load the store.
  void publish() {
    const Deadline start = Clock::now();
    store_->set(entry_key(bootstrap_.rank), encode(own_));
    const auto store_latency =
        std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start);
    backoff_ = std::clamp<std::chrono::microseconds>(store_latency * bootstrap_.size / 4, backoff_,
                                                     100ms + 1ms * bootstrap_.size);
  }

  // The other ranks' side of an exchange.
  Table await_table() {
    if (round_ > 1) publish();
    do {
      const auto session = round_ == 1 ? get<uint64_t>(kSessionKey) : std::nullopt;
      if (session && *session != own_.session) {
        own_.session = *session;
        publish();
      }
      const auto table = get<Table>(table_key());
      if (table && std::ssize(table->entries) > bootstrap_.rank &&
          table->entries[bootstrap_.rank].nonce == own_.nonce &&
          (std::ssize(table->entries) == bootstrap_.size || table->error.code >= 0)) {
        return *table;
      }
    } while (back_off());

    // Timed out. If no other rank's entry is missing, the absent rank is rank 0.
    std::vector<int> absent;
    for (int rank = 1; rank < bootstrap_.size && own_.session != 0; ++rank) {
      if (!entry_of(rank)) absent.push_back(rank);
    }
    return {{}, BootstrapError::timed_out(bootstrap_, absent.empty() ? std::vector{0} : absent)};
  }

  BootstrapArgs bootstrap_;
  std::shared_ptr<Store> store_;
  Entry own_{0, random_word(), bootstrap_.size, {}};
  int round_ = 0;
  std::chrono::microseconds backoff_{};
};

}  // namespace

std::unique_ptr<Rendezvous> store_rendezvous(const BootstrapArgs& bootstrap,
                                             std::shared_ptr<Store> store) {
  return std::make_unique<StoreRendezvous>(bootstrap, std::move(store));
}

}  // namespace tutti
