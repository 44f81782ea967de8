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
  Absence absence;

  template <class Archive>
  void fields(Archive& archive) {
    archive(entries, absence);
  }
};

class StoreRendezvous final : public Rendezvous {
 public:
  StoreRendezvous(const Seat& seat, std::shared_ptr<Store> store)
      : seat_(seat), store_(std::move(store)) {}

  std::vector<std::string> exchange(const std::string& note) override {
    ++round_;
    pause_ = 200us;
    own_.note = note;
    const Table table = seat_.rank == 0 ? gather() : follow();
    table.absence.raise_if_set();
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
      return value && value->size() <= kLongestTable ? std::optional(decode<T>(*value))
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
         Clock::now() < end && !seat_.deadline.is_over();)
      std::this_thread::sleep_until(std::min(end, Clock::now() + seat_.deadline.next_sleep()));
    pause_ = std::min<std::chrono::microseconds>(pause_ * 3 / 2, 100ms + 1ms * seat_.size);
    return !seat_.deadline.is_over();
  }

  Table gather() {
    if (round_ == 1) store_->set(kSessionKey, encode(own_.session = own_.nonce));
    Table table{std::vector<Entry>(seat_.size), {}};
    table.entries[0] = own_;
    std::vector<int> absent;
    for (int rank = 1; rank < seat_.size; ++rank) {
      std::optional<Entry> entry;
      while (!(entry = entry_of(rank)) && absent.empty() && pause()) {
      }
      if (!entry)
        absent.push_back(rank);
      else
        table.entries[rank] = *entry;
      if (entry && entry->size != seat_.size)
        table.absence = Absence::wrong_size(seat_, rank, entry->size);
    }
    if (!absent.empty() && table.absence.code < 0) table.absence = Absence::of(seat_, absent);
    store_->set(table_key(), encode(table));
    return table;
  }

  // Rank 0 reads one entry after another, so asking much sooner only loads the store.
  void post() {
    const Deadline start = Clock::now();
    store_->set(entry_key(seat_.rank), encode(own_));
    const auto each = std::chrono::duration_cast<std::chrono::microseconds>(Clock::now() - start);
    pause_ = std::clamp<std::chrono::microseconds>(each * seat_.size / 4, pause_,
                                                   100ms + 1ms * seat_.size);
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
      if (table && std::ssize(table->entries) > seat_.rank &&
          table->entries[seat_.rank].nonce == own_.nonce &&
          (std::ssize(table->entries) == seat_.size || table->absence.code >= 0)) {
        return *table;
      }
    } while (pause());

    std::vector<int> absent;
    for (int rank = 1; rank < seat_.size && own_.session != 0; ++rank) {
      if (!entry_of(rank)) absent.push_back(rank);
    }
    return {{}, Absence::of(seat_, absent.empty() ? std::vector{0} : absent)};
  }

  Seat seat_;
  std::shared_ptr<Store> store_;
  Entry own_{0, random_word(), seat_.size, {}};
  int round_ = 0;
  std::chrono::microseconds pause_{};
};

}  // namespace

std::unique_ptr<Rendezvous> store_rendezvous(const Seat& seat, std::shared_ptr<Store> store) {
  return std::make_unique<StoreRendezvous>(seat, std::move(store));
}

}  // namespace tutti
