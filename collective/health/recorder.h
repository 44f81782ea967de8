#pragma once

// The flight recorder, from which status rounds and `Communicator::counters` are answered.

#include <array>
#include <atomic>
#include <optional>
#include <vector>

#include <tutti/counters.h>

#include "collective/call.h"

namespace tutti {

// A logged send or receive.
struct P2pRecord {
  uint64_t count = 0;
  int32_t peer = 0;
  int32_t tag = 0;
  DataType type = DataType::u8;
  uint8_t sending = 0;
  uint16_t unused = 0;
  uint32_t after = 0;  // The low bits of the number of the last collective before it.
};
// As in "send f32 x 8 to rank 1, tag 0".
std::string describe(const P2pRecord& p2p_record);

// The last calls and the counters of one rank in one group. Any thread may read it, and writers
// never wait.
class Recorder {
 public:
  // How many collectives are kept. It must exceed the number that can be queued.
  static constexpr uint64_t kCalls = 1024;
  static constexpr uint64_t kP2pRecords = 4;

  Recorder(uint64_t group, int ranks) : signature_(group), waited_(ranks) {}

  // Gives `call` its sequence number and signature, and records it. One thread at a time.
  void number(Call& call);
  void count_bytes(uint64_t bytes) {
    bytes_.store(bytes_.load(std::memory_order_relaxed) + bytes, std::memory_order_relaxed);
    latest_bytes_ = bytes;
  }
  // What was counted for the last collective. For the thread that made it.
  uint64_t latest_bytes() const { return latest_bytes_; }
  // Calls that a graph has run again. Any thread may call it.
  void count_replays(uint64_t calls, uint64_t bytes) {
    replayed_calls_ += calls;
    replayed_bytes_ += bytes;
  }
  // Logs a send or a receive. Any thread may call it.
  void add(P2pRecord p2p_record);
  void count_wait(int peer, Clock::duration time) {
    (peer >= 0 ? waited_[peer] : waited_for_any_)
        .fetch_add(time.count(), std::memory_order_relaxed);
  }

  // The sequence number of the host collective that a thread is running, or 0.
  void set_running(uint64_t sequence) { running_.store(sequence, std::memory_order_relaxed); }
  uint64_t running() const { return running_.load(std::memory_order_relaxed); }

  // The sequence number of the last collective.
  uint64_t latest() const { return latest_.load(std::memory_order_acquire); }
  // Collectives and messages together.
  uint64_t count_calls() const { return latest() + p2p_count_ + replayed_calls_; }
  // Empty if that call has not been made yet, or has been overwritten.
  std::optional<Call> find_call(uint64_t sequence) const;
  // The oldest first. A record that is being written may be torn, so use them only in messages.
  std::vector<P2pRecord> p2p_records() const;
  Counters counters() const;
  // For all ranks together.
  Clock::duration time_waited() const;

 private:
  // A T stored as atomic words, so that a concurrent read may be torn but is no data race.
  template <class T>
  class AtomicRecord {
   public:
    void store(const T& value);
    T load() const;

   private:
    using Words = std::array<uint64_t, sizeof(T) / sizeof(uint64_t)>;
    std::array<std::atomic<uint64_t>, std::tuple_size_v<Words>> words_{};
  };

  uint64_t signature_;
  uint64_t latest_bytes_ = 0;
  std::atomic<uint64_t> latest_{0};  // Publishes the record of that call.
  std::atomic<uint64_t> bytes_{0};   // The counters publish nothing.
  std::atomic<uint64_t> running_{0};
  std::atomic<uint64_t> p2p_count_{0};
  std::atomic<uint64_t> p2p_bytes_{0};
  std::atomic<uint64_t> replayed_calls_{0};
  std::atomic<uint64_t> replayed_bytes_{0};
  std::vector<std::atomic<Clock::rep>> waited_;
  std::atomic<Clock::rep> waited_for_any_{0};
  std::array<AtomicRecord<P2pRecord>, kP2pRecords> p2p_records_;
  std::array<AtomicRecord<Call>, kCalls> calls_;
};

}  // namespace tutti
