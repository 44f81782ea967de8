#include "collective/health/recorder.h"

#include <bit>
#include <cstring>

namespace tutti {

std::string describe(const P2pRecord& p2p_record) {
  return fmt::format(
      "{} {} x {} {} {}, tag {}", p2p_record.sending != 0 ? "send" : "recv", name(p2p_record.type),
      p2p_record.count, p2p_record.sending != 0 ? "to" : "from",
      p2p_record.peer < 0 ? "any rank" : fmt::format("rank {}", p2p_record.peer), p2p_record.tag);
}

template <class T>
void Recorder::AtomicRecord<T>::store(const T& value) {
  // A word at a time: a wider load of fields that were just written would wait for those stores.
  for (size_t i = 0; i < words_.size(); ++i) {
    uint64_t word = 0;
    std::memcpy(&word, reinterpret_cast<const std::byte*>(&value) + i * sizeof word, sizeof word);
    words_[i].store(word, std::memory_order_release);
  }
}

template <class T>
T Recorder::AtomicRecord<T>::load() const {
  Words words{};
  for (size_t i = 0; i < words.size(); ++i) words[i] = words_[i].load(std::memory_order_acquire);
  return std::bit_cast<T>(words);
}

void Recorder::number(Call& call) {
  latest_bytes_ = 0;
  call.sequence = latest_.load(std::memory_order_relaxed) + 1;
  call.signature = signature_ = call.signature_after(signature_);
  calls_[call.sequence % kCalls].store(call);
  latest_.store(call.sequence, std::memory_order_release);
}

void Recorder::add(P2pRecord p2p_record) {
  p2p_record.after = static_cast<uint32_t>(latest());
  p2p_bytes_.fetch_add(p2p_record.count * size_of(p2p_record.type), std::memory_order_relaxed);
  p2p_records_[p2p_count_.fetch_add(1, std::memory_order_relaxed) % kP2pRecords].store(p2p_record);
}

std::optional<Call> Recorder::find_call(uint64_t sequence) const {
  if (sequence == 0 || sequence > latest()) return std::nullopt;
  const Call call = calls_[sequence % kCalls].load();
  // The ring may have wrapped, and the writer reached this record, during the load.
  if (latest() + 1 >= sequence + kCalls) return std::nullopt;
  return call;
}

std::vector<P2pRecord> Recorder::p2p_records() const {
  const uint64_t end = p2p_count_;
  std::vector<P2pRecord> last;
  for (uint64_t at = end - std::min(end, kP2pRecords); at < end; ++at)
    last.push_back(p2p_records_[at % kP2pRecords].load());
  return last;
}

Counters Recorder::counters() const {
  // Call 1 is the library's own connect, which does not count.
  Counters counters{count_calls() - 1, bytes_ + p2p_bytes_ + replayed_bytes_, {}};
  for (const auto& time : waited_) counters.waited.emplace_back(Clock::duration(time));
  return counters;
}

Clock::duration Recorder::time_waited() const {
  Clock::rep total = waited_for_any_;
  for (const auto& time : waited_) total += time;
  return Clock::duration(total);
}

}  // namespace tutti
