// Meeting through a Store that may hold an earlier job's entries.
//
// Rank 0 posts a fresh session number. Each other rank posts its note under that number, with a
// nonce of its own; rank 0 gathers them into one table. A rank believes only a table that holds
// its nonce, and follows the session number until it finds one. Keys are reused, so the store does
// not grow, and the number of operations is linear in the ranks.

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
  std::string note;

  template <class Archive>
  void fields(Archive& archive) {
    archive(session, nonce, size, note);
  }
};

struct Table {
  std::vector<Entry> entries;
  BootstrapError bootstrap_error;

  template <class Archive>
  void fields(Archive& archive) {
    archive(entries, bootstrap_error);
  }
};

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(const BootstrapArgs& bootstrap, std::shared_ptr<Store> store)
      : bootstrap_(bootstrap), store_(std::move(store)) {}

  std::vector<std::string> exchange(const std::string& note) override {
    ++round_;
    pause_ = 200us;
    own_.note = note;
    const Table table = bootstrap_.rank == 0 ? gather() : follow();
    table.bootstrap_error.raise_if_set();
    std::vector<std::string> notes;
    for (const Entry& entry : table.entries) notes.push_back(entry.note);
    return notes;
  }

 private:
  static constexpr const char* kSessionKey = "tutti-session";
  std::string entry_key(int rank) const { return fmt::format("tutti-{}-rank-{}", round_, rank); }
  std::string table_key() const { return fmt::format("tutti-{}-table", round_); }

  // A damaged value is some earlier job's, and will be replaced.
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

  // False at the deadline.
  bool pause() {
    for (const Deadline end = Clock::now() + pause_;
         Clock::now() < end && !bootstrap_.deadline.is_over();)
      std::this_thread::sleep_until(std::min(end, Clock::now() + bootstrap_.deadline.next_sleep()));
    pause_ = std::min<std::chrono::microseconds>(pause_ * 3 / 2, 100ms + 1ms * bootstrap_.size);
    return !bootstrap_.deadline.is_over();
  }

  Table gather() {
    if (round_ == 1) store_->set(kSessionKey, encode(own_.session = own_.nonce));
    Table table{std::vector<Entry>(bootstrap_.size), {}};
    table.entries[0] = own_;
    std::vector<int> absent;
    for (int rank = 1; rank < bootstrap_.size; ++rank) {
      std::optional<Entry> entry;
      while (!(entry = entry_of(rank)) && absent.empty() && pause()) {
      }
      if (!entry)
        absent.push_back(rank);
      else
        table.entries[rank] = *entry;
      if (entry && entry->size != bootstrap_.size)
        table.bootstrap_error = BootstrapError::wrong_size(bootstrap_, rank, entry->size);
    }
    if (!absent.empty() && table.bootstrap_error.code < 0)
      table.bootstrap_error = BootstrapError::of(bootstrap_, absent);
    store_->set(table_key(), encode(table));
    return table;
  }

  // Rank 0 reads one entry after another, so asking much sooner only loads the store.
  void post() {
    const Deadline start = Clock::now();
    store_->set(entry_key(bootstrap_.rank), encode(own_));
    const auto each = std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start);
    pause_ = std::clamp<std::chrono::microseconds>(each * bootstrap_.size / 4, pause_,
                                                   100ms + 1ms * bootstrap_.size);
  }

  Table follow() {
    if (round_ > 1) post();
    do {
      const auto session = round_ == 1 ? get<uint64_t>(kSessionKey) : std::nullopt;
      if (session && *session != own_.session) {
        own_.session = *session;
        post();
      }
      const auto table = get<Table>(table_key());
      if (table && std::ssize(table->entries) > bootstrap_.rank &&
          table->entries[bootstrap_.rank].nonce == own_.nonce &&
          (std::ssize(table->entries) == bootstrap_.size || table->bootstrap_error.code >= 0)) {
        return *table;
      }
    } while (pause());

    std::vector<int> absent;
    for (int rank = 1; rank < bootstrap_.size && own_.session != 0; ++rank) {
      if (!entry_of(rank)) absent.push_back(rank);
    }
    return {{}, BootstrapError::of(bootstrap_, absent.empty() ? std::vector{0} : absent)};
  }

  BootstrapArgs bootstrap_;
  std::shared_ptr<Store> store_;
  Entry own_{0, random_word(), bootstrap_.size, {}};
  int round_ = 0;
  std::chrono::microseconds pause_{};
};

}  // namespace

std::unique_ptr<Rendezvous> store_rendezvous(const BootstrapArgs& bootstrap,
                                             std::shared_ptr<Store> store) {
  return std::make_unique<StoreRendezvous>(bootstrap, std::move(store));
}

}  // namespace tutti
