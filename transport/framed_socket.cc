#include "transport/framed_socket.h"

#include "core/wire.h"

namespace tutti {

void FramedSocket::send(std::string_view frame) {
  outgoing_ += encode(static_cast<uint32_t>(frame.size()));
  outgoing_ += frame;
  flush();
}

bool FramedSocket::flush() {
  while (!outgoing_.empty()) {
    const ssize_t sent = ::send(socket_.get(), outgoing_.data(), outgoing_.size(), MSG_NOSIGNAL);
    if (sent < 0 && would_block()) return false;
    // The socket stays open after an error: the peer's last words may still be unread.
    outgoing_.erase(0, sent < 0 ? outgoing_.size() : static_cast<size_t>(sent));
  }
  return true;
}

bool FramedSocket::read_up_to(size_t bytes) {
  while (socket_ && incoming_.size() < bytes) {
    char block[4096];
    const ssize_t got =
        recv(socket_.get(), block, std::min(sizeof block, bytes - incoming_.size()), 0);
    if (got < 0 && would_block()) break;
    if (got > 0)
      incoming_.append(block, static_cast<size_t>(got));
    else
      socket_ = Descriptor();
  }
  return incoming_.size() >= bytes;
}

std::optional<std::string> FramedSocket::receive() {
  if (!read_up_to(sizeof(uint32_t))) return std::nullopt;
  const size_t length = decode<uint32_t>(incoming_);
  if (length > limit_) socket_ = Descriptor();
  if (!read_up_to(sizeof(uint32_t) + length)) return std::nullopt;
  return std::exchange(incoming_, {}).substr(sizeof(uint32_t));
}

}  // namespace tutti
