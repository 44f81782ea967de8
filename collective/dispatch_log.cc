#include "collective/dispatch_log.h"

#include <algorithm>

#include "collective/progress.h"
#include "collective/trace.h"

namespace tutti {
namespace {

// As in "route peer, algorithm one-shot, kernel ll, 4 blocks".
std::string describe_dispatch(const Dispatch& dispatch) {
  std::string text = fmt::format("route {}", dispatch.route);
  if (*dispatch.algorithm != '\0') text += fmt::format(", algorithm {}", dispatch.algorithm);
  if (*dispatch.kernel != '\0')
    text += fmt::format(", kernel {}, {} block(s)", dispatch.kernel, dispatch.blocks);
  return text;
}

std::string json_members(uint64_t sequence, const Dispatch& dispatch) {
  std::string text = fmt::format(R"("route":"{}")", dispatch.route);
  if (*dispatch.algorithm != '\0') text += fmt::format(R"(,"algorithm":"{}")", dispatch.algorithm);
  if (*dispatch.kernel != '\0')
    text += fmt::format(R"(,"kernel":"{}","blocks":{})", dispatch.kernel, dispatch.blocks);
  if (sequence != 0) text += fmt::format(R"(,"sequence":{})", sequence);
  return text;
}

}  // namespace

void DispatchLog::add(const Call& call, const Dispatch& dispatch) {
  if (call.is_message()) return write(0, "a send or receive", dispatch);
  if (is_new(call.sequence, dispatch)) write(call.sequence, describe(call), dispatch);
}

bool DispatchLog::is_new(uint64_t sequence, const Dispatch& dispatch) {
  std::string text = describe_dispatch(dispatch);
  const std::lock_guard lock(mutex_);
  std::vector<std::string>& written = written_[sequence];
  if (std::count(written.begin(), written.end(), text) > 0) return false;
  written.push_back(std::move(text));
  // No more calls than this can be queued, on the host and the device together.
  if (written_.size() > 2 * Progress::kMaxQueued) written_.erase(written_.begin());
  return true;
}

void DispatchLog::write(uint64_t sequence, const std::string& call,
                        const Dispatch& dispatch) const {
  log_(LogLevel::debug, "{} takes {}", call, describe_dispatch(dispatch));
  if (trace_ != nullptr) trace_->mark("dispatch", comm_id_, json_members(sequence, dispatch));
}

}  // namespace tutti
