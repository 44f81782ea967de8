#include "transport/sockets/framed_socket.h"

#include "core/wire.h"
#include "transport/sockets/keepalive.h"
#include "transport/sockets/socket.h"

namespace tutti {

void FramedSocket::send(std::string_view frame) {
  outgoing_ += encode(static_cast<uint32_t>(frame.size()));
  outgoing_ += frame;
  flush();
}

bool FramedSocket::flush() {
  try {
    while (!outgoing_.empty()) {
      const size_t sent = connection_.send({}, {outgoing_.data(), outgoing_.size()});
      if (sent == 0) return false;
      outgoing_.erase(0, sent);
    }
  } catch (const Error& error) {
    const auto* broken = dynamic_cast<const BrokenStream*>(&error);
    ended_in_silence_ |= broken != nullptr && is_silence(broken->number);
    outgoing_.clear();  // The socket stays open: the peer's last frames may still be unread.
  }
  return true;
}

bool FramedSocket::read_up_to(size_t bytes) {
  try {
    while (connection_ && incoming_.size() < bytes) {
      char block[16384];
      const size_t got =
          connection_.receive(block, std::min(sizeof block, bytes - incoming_.size()));
      if (got == 0) break;
      incoming_.append(block, got);
    }
  } catch (const BrokenStream& end) {
    // Unlike TCP, a Unix socket delivers all data before it reports a reset.
    ended_in_order_ =
        incoming_.empty() && (end.number == 0 || Address::of(socket()).family() == AF_UNIX);
    ended_in_silence_ |= is_silence(end.number);
    close();
  } catch (const Error&) {
    close();
  }
  return incoming_.size() >= bytes;
}

std::optional<std::string> FramedSocket::receive() {
  if (!read_up_to(sizeof(uint32_t))) return std::nullopt;
  const size_t length = decode<uint32_t>(incoming_);
  if (length > limit_) close();
  if (!read_up_to(sizeof(uint32_t) + length)) return std::nullopt;
  return std::exchange(incoming_, {}).substr(sizeof(uint32_t));
}

}  // namespace tutti
