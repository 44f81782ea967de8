#include "transport/sockets/keepalive.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>

#include "core/error.h"
#include "transport/sockets/socket.h"

namespace tutti {
namespace {

// Connections that fall silent together reach the limit up to one interval apart. The watchdog
// waits that long to tell a lost host from a dead link.
constexpr int64_t kUsualMaxIntervalSeconds = 3;
// The most that Linux takes.
constexpr int64_t kMaxKeepaliveSeconds = 32767;
constexpr int64_t kMaxKeepalives = 127;
// A check costs a system call, and keepalives are at least a second apart.
constexpr auto kSilenceCheckPeriod = 100ms;

}  // namespace

void keep_alive(const Descriptor& socket, milliseconds silence) {
  if (silence == 0ms) return;
  const int64_t limit = std::chrono::ceil<std::chrono::seconds>(silence_limit(silence)).count();
  const int64_t usual = std::clamp<int64_t>(limit / 10, 1, kUsualMaxIntervalSeconds);
  const int64_t interval = std::clamp(limit / kMaxKeepalives + 1, usual, kMaxKeepaliveSeconds);
  // The kernel gives up an interval or two after the limit, so `time_unanswered` shows it first.
  const int64_t count = std::min(limit / interval + 1, kMaxKeepalives);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, static_cast<int>(interval));
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, static_cast<int>(interval));
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, static_cast<int>(count));
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE);
}

milliseconds time_unanswered(const Descriptor& socket) {
  tcp_info info{};  // Stays zero for a Unix socket.
  socklen_t length = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  if (info.tcpi_probes < 2 && info.tcpi_retransmits < 3) return 0ms;
  // A socket that only receives does not count its peer's packets as ACKs.
  return milliseconds(std::min(info.tcpi_last_ack_recv, info.tcpi_last_data_recv));
}

// In place of ETIMEDOUT, the kernel reports the last failure of routing or ARP, if there was one.
bool is_silence(int error) {
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH ||
         error == EHOSTDOWN || error == ENETDOWN;
}

// It takes two checks, since the answer to the latest probe may be on its way.
void SilenceWatch::check(const Descriptor& socket, milliseconds silence) {
  const Deadline now = Clock::now();
  if (silence == 0ms || now < next_check_) return;
  next_check_ = now + kSilenceCheckPeriod;
  const milliseconds unanswered = time_unanswered(socket);
  is_silent_ |= was_unanswered_ && unanswered >= silence_limit(silence);
  was_unanswered_ = unanswered > 0ms;
}

void fail_silent_link(const std::string& link, milliseconds silence) {
  fail(ErrorCode::peer_lost, "{} has been silent for {} (TUTTI_SILENCE)", link, describe(silence));
}

}  // namespace tutti
