#include "collective/health/statement.h"

namespace tutti {

History History::of(const Recorder& recorder, uint64_t sequence) {
  History history{recorder.latest()};
  const uint64_t last = std::min(sequence, history.latest);
  for (uint64_t at = last - std::min(last, kCalls) + 1; at <= last; ++at) {
    // Without the rank's own timeout, so that equal histories merge.
    if (const auto call = recorder.find_call(at)) history.calls.emplace_back(*call).timeout = {};
  }
  return history;
}

const Call* History::find(uint64_t sequence) const {
  const auto found = std::find_if(calls.begin(), calls.end(),
                                  [&](const Call& call) { return call.sequence == sequence; });
  return found == calls.end() ? nullptr : &*found;
}

void Reports::add(Reports more) {
  hops = std::max(hops, more.hops);
  for (Bundle& bundle : more.bundles) {
    const auto same = std::find_if(bundles.begin(), bundles.end(), [&](const Bundle& one) {
      return one.history == bundle.history;
    });
    if (same == bundles.end())
      bundles.push_back(std::move(bundle));
    else
      same->reports.insert(same->reports.end(), bundle.reports.begin(), bundle.reports.end());
  }
}

}  // namespace tutti
