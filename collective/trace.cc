#include "collective/trace.h"

#include <fcntl.h>
#include <sys/file.h>

#include <filesystem>
#include <system_error>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/threads.h"
#include "core/types.h"

namespace tutti {
namespace {

// Each event is a line that starts with a comma.
constexpr std::string_view kHead =
    "[\n{\"name\":\"tutti-trace\",\"ph\":\"M\",\"pid\":0,\"args\":{\"version\":1}}\n";
constexpr size_t kMaxText = 8 * kKiB;
constexpr size_t kMaxPending = 256 * kMiB;
// Enough of an event to hold its rank and time, which no other event has.
constexpr size_t kMaxMarker = 128;
constexpr std::string_view kLockAdvice =
    "Ranks on several hosts need locks that span the hosts, as with Lustre's mount option flock. "
    "Otherwise set TUTTI_TRACE to a file on each host's own disk";

std::string as_json(const std::string& text) {
  return nlohmann::json(text.substr(0, kMaxText))
      .dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

std::string read_at(const Descriptor& file, off_t offset, size_t bytes) {
  std::string text(bytes, '\0');
  text.resize(checked(pread(file.get(), text.data(), bytes, offset), "read it"));
  return text;
}

// The offset after the last complete event. A killed writer may have left a partial one.
off_t end_of_events(const Descriptor& file) {
  const off_t size = checked(lseek(file.get(), 0, SEEK_END), "seek in it");
  const off_t from = std::max<off_t>(0, size - 8 * kMaxText);
  const size_t last = read_at(file, from, size - from).rfind("}\n");
  return last == std::string::npos ? from : from + static_cast<off_t>(last) + 2;
}

}  // namespace

Trace::Trace(const std::string& path, int rank, const std::string& label, Log log)
    : path_(path), rank_(rank), log_(log) {
  try {
    if (std::error_code unknown; std::filesystem::is_directory(path, unknown))
      path_ += "/tutti-trace.json";
    file_ = Descriptor::unshared(
        [&] { return open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666); });
    if (!file_) fail_errno("open it");
    if (!kHead.starts_with(read_at(file_, 0, kHead.size())))
      throw_invalid("it exists, and is not a trace of version 1; name another file");
  } catch (const Error& error) {
    throw_invalid("TUTTI_TRACE names {}: {}", in_quotes(path_), message_of(error));
  }
  add("M", fmt::format(R"(,"name":"process_name","args":{{"name":{}}})",
                       as_json(fmt::format("rank {} ({})", rank, label))));
  thread_ = start_thread("tutti-trace", [this] { run(); });
}

Trace::~Trace() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

void Trace::begin(const char* name, uint64_t comm_id, const std::string& details) {
  add("B", fmt::format(R"(,"name":"{}","args":{{"communicator":"{:x}","call":{}}})", name, comm_id,
                       as_json(details)));
}

void Trace::end(const Error* error) {
  add("E",
      error != nullptr ? fmt::format(R"(,"args":{{"error":{}}})", as_json(error->what())) : "");
}

void Trace::mark(const char* name, uint64_t comm_id, const std::string& arguments) {
  add("i", fmt::format(R"(,"s":"t","name":"{}","args":{{"communicator":"{:x}",{}}})", name, comm_id,
                       arguments));
}

void Trace::add(const char* phase, const std::string& members) {
  const int64_t now = std::chrono::system_clock::now().time_since_epoch() / 1ns;
  // Perfetto takes process 0 for the kernel.
  const std::string event =
      fmt::format(R"(,{{"ph":"{}","pid":{},"tid":{},"ts":{}.{:03}{}}})"
                  "\n",
                  phase, rank_ + 1, thread_id(), now / 1000, now % 1000, members);
  const std::lock_guard lock(mutex_);
  if (!given_up_) pending_ += event;
}

// False if another rank has the lock.
bool Trace::append(const std::string& events) {
  if (flock(file_.get(), LOCK_EX | LOCK_NB) < 0) {
    if (errno == EWOULDBLOCK) return false;
    fail(ErrorCode::system, "cannot lock it: {}. {}", std::generic_category().message(errno),
         kLockAdvice);
  }
  const std::unique_ptr<const Descriptor, void (*)(const Descriptor*)> unlock(
      &file_, [](const Descriptor* file) { flock(file->get(), LOCK_UN); });
  warn_if_overwritten();
  const off_t end = end_of_events(file_);
  const auto finish_with = [&](const std::string& last) {
    const std::string text = (end == 0 ? std::string(kHead) : "") + last + "]\n";
    file_.write_at(end, text, "write to it");
    checked(ftruncate(file_.get(), end + std::ssize(text)), "write to it");
  };
  try {
    finish_with(events);
  } catch (const Error&) {
    finish_with({});  // On a full disk, what the file held before still fits.
    throw;
  }
  marker_offset_ = end == 0 ? std::ssize(kHead) : end;
  marker_ = events.substr(0, kMaxMarker);
  return true;
}

// Where locks hold only within a host, flock succeeds, and ranks overwrite each other's events.
void Trace::warn_if_overwritten() {
  if (has_warned_ || read_at(file_, marker_offset_, marker_.size()) == marker_) return;
  has_warned_ = true;
  log_(LogLevel::warn, "the trace {} has lost events: another writer overwrote them. {}",
       in_quotes(path_), kLockAdvice);
}

void Trace::run() {
  std::string events;
  try {
    for (Deadline last_chance = Deadline::max();
         last_chance == Deadline::max() || !events.empty();) {
      std::unique_lock lock(mutex_);
      if (!stop_.wait_for(lock, events.empty() ? 100ms : 2ms, [&] { return stopping_; })) {
        events += std::exchange(pending_, {});
      } else if (last_chance == Deadline::max()) {
        events += pending_;
        last_chance = Clock::now() + 2s;
      }
      lock.unlock();
      if (events.empty() || append(events))
        events.clear();
      else if (events.size() > kMaxPending || Clock::now() > last_chance)
        fail(ErrorCode::system, "another process keeps it locked");
      else
        std::this_thread::sleep_for(1ms);
    }
  } catch (...) {
    log_(LogLevel::warn, "the trace {} ends here: {}", in_quotes(path_),
         message_of(current_error()));
    const std::lock_guard lock(mutex_);
    given_up_ = true;
  }
}

}  // namespace tutti
