#pragma once

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include <tutti/error.h>

#include "core/clock.h"
#include "core/log.h"
#include "transport/sockets/descriptor.h"

namespace tutti {

// One rank's part of a trace in Chrome's JSON array format, which Perfetto opens. All ranks append
// to one file under a lock, and the file is valid JSON after each append. A background thread
// writes, so the trace also shows the call in which a rank hangs or is killed. Thread-safe.
class Trace {
 public:
  // Throws `invalid_argument` if `path` cannot be written, or holds anything but a trace.
  Trace(const std::string& path, int rank, const std::string& label, Log log);
  ~Trace();

  // Begin and end a duration event on the calling thread's track.
  void begin(const char* name, uint64_t comm_id, const std::string& details);
  void end(const Error* error);
  // An instant event on that track. `arguments` are JSON members.
  void mark(const char* name, uint64_t comm_id, const std::string& arguments);

 private:
  void add(const char* phase, const std::string& members);
  void run();
  bool append(const std::string& events);
  void warn_if_overwritten();

  std::string path_;
  int rank_;
  Log log_;
  Descriptor file_;
  // How this rank's last append began, and where. Only the background thread uses these.
  std::string marker_;
  off_t marker_offset_ = 0;
  bool has_warned_ = false;

  std::mutex mutex_;
  std::condition_variable stop_;
  std::string pending_;
  bool stopping_ = false;
  bool given_up_ = false;
  std::thread thread_;
};

}  // namespace tutti
