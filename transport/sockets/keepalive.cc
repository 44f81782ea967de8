#include "transport/sockets/keepalive.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>
#include <cerrno>

#include "transport/sockets/socket.h"

namespace tutti {
namespace {

// Connections that fall silent together reach the limit up to one interval apart. The watchdog
// waits that long to tell a lost host from a dead link.
constexpr int64_t kUsualMaxIntervalSeconds = 3;
// The most that Linux takes.
constexpr int64_t kMaxKeepaliveSeconds = 32767;
constexpr int64_t kMaxKeepalives = 127;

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

}  // namespace tutti
