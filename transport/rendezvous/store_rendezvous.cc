// A rendezvous through a key-value Store, which may still hold an earlier job's entries.
//
//   1. Rank 0 publishes a random session number.
//   2. Each other rank publishes its payload with that number and a random nonce of its own.
//   3. Rank 0 gathers the entries of its session, and publishes them as one table.
//
// A rank may first read a stale session number, so it publishes again whenever the number changes,
// and accepts only a table that holds its own nonce. Every job uses the same keys, so the store
// does not grow. The number of store operations is linear in the ranks.
//
// Of two jobs that connect at once, the one whose rank 0 came last takes the store over, unless the
// launcher says that it is the earlier one. A rank never publishes into another launch's session.

#include <algorithm>
#include <thread>

#include "core/hash.h"
#include "core/wire.h"
#include "transport/rendezvous/rendezvous.h"

namespace tutti {
namespace {

// A longer table is split over several keys. torchrun's store takes 8 MiB, and etcd 1.5 MiB.
constexpr size_t kMaxValueBytes = kMiB;
// How often a waiting rank 0 shows that its session is live, and not left by a job that has ended.
constexpr auto kHeartbeatInterval = 500ms;

struct Session {
  uint64_t number = 0;
  LaunchId launch{};
};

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
  static constexpr const char* kHeartbeatKey = "tutti-heartbeat";
  std::string entry_key(int rank) const { return fmt::format("tutti-{}-rank-{}", round_, rank); }
  std::string table_key(size_t part) const {
    return fmt::format("tutti-{}-table{}", round_, part == 0 ? "" : fmt::format("-{}", part));
  }

  // A value that does not decode is left from an earlier job, and will be replaced.
  template <class T>
  static std::optional<T> try_decode(const std::optional<std::string>& value) {
    try {
      return value ? std::optional(decode<T>(*value)) : std::nullopt;
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  // Older versions write only the number, and must still get their mismatch reported.
  std::optional<Session> get_session() {
    const auto value = store_->get(kSessionKey);
    const auto number = try_decode<uint64_t>(value);
    if (!number) return std::nullopt;
    return Session{*number,
                   try_decode<LaunchId>(value->substr(sizeof *number)).value_or(LaunchId{})};
  }
  void set_session() { store_->set(kSessionKey, encode(own_.session, bootstrap_.launch)); }

  // Every part is full but the last. The first is written last, so it shows that all are there.
  void set_table(const Table& table) {
    const std::string bytes = encode(table);
    for (size_t part = bytes.size() / kMaxValueBytes + 1; part-- > 0;)
      store_->set(table_key(part), bytes.substr(part * kMaxValueBytes, kMaxValueBytes));
  }

  // Empty unless the table is the answer to this rank's entry.
  std::optional<Table> get_table() {
    std::string bytes;
    for (size_t part = 0; bytes.size() == part * kMaxValueBytes; ++part) {
      const auto value = store_->get(table_key(part));
      if (!value || bytes.size() + value->size() > kMaxGatheredBytes) return std::nullopt;
      bytes += *value;
    }
    auto table = try_decode<Table>(bytes);
    if (!table || std::ssize(table->entries) <= bootstrap_.rank ||
        table->entries[0].session != own_.session ||
        table->entries[bootstrap_.rank].nonce != own_.nonce ||
        (std::ssize(table->entries) != bootstrap_.size && table->error.code < 0)) {
      return std::nullopt;
    }
    return table;
  }

  std::optional<Entry> entry_of(int rank) {
    auto entry = try_decode<Entry>(store_->get(entry_key(rank)));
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

  [[noreturn]] void fail_taken_over(const Session& other) const {
    if (!bootstrap_.launch.admits(other.launch))
      BootstrapError::wrong_launch(bootstrap_.rank, bootstrap_.launch, other.launch).throw_if_set();
    fail(ErrorCode::mismatch,
         "another rank 0 began to connect in the same directory or store; give each job its own");
  }

  // Rank 0 calls this while it waits.
  void keep_session() {
    if (const auto session = get_session(); session && session->number != own_.session) {
      if (!bootstrap_.launch.is_later_than(session->launch)) fail_taken_over(*session);
      set_session();
    }
    if (bootstrap_.launch.name.empty() || Clock::now() < next_heartbeat_) return;
    store_->set(kHeartbeatKey, encode(own_.session, random_word()));
    next_heartbeat_ = Clock::now() + kHeartbeatInterval;
  }

  // Rank 0's side of an exchange.
  Table gather_table() {
    if (round_ == 1) {
      own_.session = own_.nonce;
      set_session();
    }
    Table table{std::vector<Entry>(bootstrap_.size), {}};
    table.entries[0] = own_;
    std::vector<int> absent;
    for (int rank = 1; rank < bootstrap_.size; ++rank) {
      std::optional<Entry> entry;
      while (!(entry = entry_of(rank)) && absent.empty() && back_off()) keep_session();
      if (!entry)
        absent.push_back(rank);
      else
        table.entries[rank] = *entry;
      if (entry && entry->size != bootstrap_.size)
        table.error = BootstrapError::wrong_size(bootstrap_, rank, entry->size);
    }
    if (!absent.empty() && table.error.code < 0)
      table.error = BootstrapError::timed_out(bootstrap_, absent);
    set_table(table);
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

  // Whether a rank 0 has shown since the last call that it still waits in `session`.
  bool has_new_heartbeat(const Session& session) {
    const auto heartbeat = store_->get(kHeartbeatKey);
    const auto before = std::exchange(last_heartbeat_, heartbeat.value_or(""));
    return before && before != last_heartbeat_ && try_decode<uint64_t>(heartbeat) == session.number;
  }

  // The other ranks' side of an exchange.
  Table await_table() {
    if (round_ > 1) publish();
    std::optional<Session> session;
    const auto is_foreign = [&] { return session && !bootstrap_.launch.admits(session->launch); };
    do {
      session = get_session();
      const bool is_new = session && session->number != own_.session;
      if (round_ == 1 && is_new && !is_foreign()) {
        own_.session = session->number;
        publish();
      }
      if (auto table = get_table()) return std::move(*table);
      if (round_ > 1 && is_new && !bootstrap_.launch.is_later_than(session->launch))
        fail_taken_over(*session);
      if (is_foreign() && session->launch.is_later_than(bootstrap_.launch) &&
          has_new_heartbeat(*session)) {
        fail_taken_over(*session);
      }
    } while (back_off());

    if (is_foreign()) {
      BootstrapError error = BootstrapError::timed_out(bootstrap_, {0});
      error.message += fmt::format("; this rank is from {}, and the last rank 0 there was from {}",
                                   bootstrap_.launch.name, session->launch.name);
      return {{}, error};
    }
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
  Deadline next_heartbeat_ = Clock::now() + kHeartbeatInterval;
  std::optional<std::string> last_heartbeat_;
};

}  // namespace

std::unique_ptr<Rendezvous> store_rendezvous(const BootstrapArgs& bootstrap,
                                             std::shared_ptr<Store> store) {
  return std::make_unique<StoreRendezvous>(bootstrap, std::move(store));
}

}  // namespace tutti
