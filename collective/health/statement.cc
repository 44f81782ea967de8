#include "collective/health/statement.h"

#include <unordered_map>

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
  bundles.reserve(bundles.size() + more.bundles.size());  // Keeps the index's views valid.
  std::unordered_map<std::string_view, Bundle*> index;
  for (Bundle& bundle : bundles) index.emplace(bundle.history, &bundle);
  for (Bundle& bundle : more.bundles) {
    if (const auto same = index.find(bundle.history); same != index.end()) {
      std::vector<Report>& reports = same->second->reports;
      reports.insert(reports.end(), bundle.reports.begin(), bundle.reports.end());
    } else {
      bundles.push_back(std::move(bundle));
    }
  }
}

}  // namespace tutti
