#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "collective/call.h"
#include "core/settings.h"

namespace tutti {

class Trace;

// What runs a call, or one stage of it. A name is empty where it does not apply.
struct Dispatch {
  const char* route = "";
  const char* algorithm = "";
  const char* kernel = "";
  unsigned blocks = 0;
};

// The algorithm of a call that works on the ranks' registered buffers directly.
inline constexpr const char* kZeroCopyName = "zero-copy";
// The algorithm of a call whose data is compressed.
constexpr const char* compressed_name(Compression format) {
  return format == Compression::int8 ? "compressed-int8" : "compressed-bf16";
}
// The route of a call or stage that involves no other rank.
inline constexpr const char* kLocalRoute = "local";

// Writes one communicator's dispatches to the trace and the debug log. Thread-safe.
class DispatchLog {
 public:
  // `trace` may be null.
  DispatchLog(Trace* trace, Log log, uint64_t comm_id)
      : trace_(trace), log_(log), comm_id_(comm_id) {}

  // This log, or null if nothing would be written.
  DispatchLog* if_enabled() {
    return trace_ != nullptr || log_.level == LogLevel::debug ? this : nullptr;
  }

  // Writes each distinct dispatch of a call once, however many chunks and stripes repeat it. Sends
  // and receives pass an empty Call, and are always written.
  void add(const Call& call, const Dispatch& dispatch);

 private:
  bool is_new(uint64_t sequence, const Dispatch& dispatch);
  void write(uint64_t sequence, const std::string& call, const Dispatch& dispatch) const;

  Trace* trace_;
  Log log_;
  uint64_t comm_id_;
  std::mutex mutex_;
  std::map<uint64_t, std::vector<std::string>> written_;  // By sequence number, for recent calls.
};

}  // namespace tutti
