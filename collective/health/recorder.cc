#include "collective/health/recorder.h"

#include <bit>

namespace tutti {

std::string describe(const Errand& errand) {
  return fmt::format("{} {} x {} {} {}, tag {}", errand.sending != 0 ? "send" : "recv",
                     name(errand.type), errand.count, errand.sending != 0 ? "to" : "from",
                     errand.peer < 0 ? "any rank" : fmt::format("rank {}", errand.peer),
                     errand.tag);
}

template <class T>
void Recorder::Record<T>::store(const T& value) {
  const auto words = std::bit_cast<Words>(value);
  for (size_t i = 0; i < words.size(); ++i) words_[i].store(words[i], std::memory_order_release);
}

template <class T>
T Recorder::Record<T>::load() const {
  Words words{};
  for (size_t i = 0; i < words.size(); ++i) words[i] = words_[i].load(std::memory_order_acquire);
  return std::bit_cast<T>(words);
}

void Recorder::number(Call& call) {
  call.sequence = latest_.load(std::memory_order_relaxed) + 1;
  call.stamp = stamp_ = call.stamp_after(stamp_);
  calls_[call.sequence % kCalls].store(call);
  latest_.store(call.sequence, std::memory_order_release);
}

void Recorder::note(const Errand& errand) {
  errand_bytes_.fetch_add(errand.count * size_of(errand.type), std::memory_order_relaxed);
  errands_[errand_count_.fetch_add(1, std::memory_order_relaxed) % kErrands].store(errand);
}

std::optional<Call> Recorder::recall(uint64_t sequence) const {
  if (sequence == 0 || sequence > latest()) return std::nullopt;
  const Call call = calls_[sequence % kCalls].load();
  // The writer may have come round to this record meanwhile.
  if (latest() + 1 >= sequence + kCalls) return std::nullopt;
  return call;
}

std::vector<Errand> Recorder::errands() const {
  const uint64_t end = errand_count_;
  std::vector<Errand> last;
  for (uint64_t at = end - std::min(end, kErrands); at < end; ++at)
    last.push_back(errands_[at % kErrands].load());
  return last;
}

Counters Recorder::counters() const {
  // The first call is the library's own, which connects.
  Counters counters{count_calls() - 1, bytes_ + errand_bytes_, {}};
  for (const auto& time : waited_) counters.waited.emplace_back(Clock::duration(time));
  return counters;
}

}  // namespace tutti
