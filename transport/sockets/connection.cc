#include "transport/sockets/connection.h"

#include <cerrno>
#include <cstring>

#include "core/types.h"

namespace tutti {
namespace {

constexpr size_t kAhead = 4 * kKiB + 64;

size_t bytes_moved(ssize_t result) {
  if (result > 0) return static_cast<size_t>(result);
  if (result < 0 && would_block()) return 0;
  fail_broken_stream(result == 0 ? 0 : errno);
}

}  // namespace

size_t Connection::send(Transport::Bytes head, Transport::Bytes body) {
  if (tls_) return tls_->send(head, body);
  iovec parts[]{{const_cast<void*>(head.data), head.size},
                {const_cast<void*>(body.data), body.size}};
  const msghdr message{nullptr, 0, parts, 2, nullptr, 0, 0};
  return bytes_moved(sendmsg(socket_.get(), &message, MSG_NOSIGNAL));
}

size_t Connection::receive(void* data, size_t size) {
  return tls_ ? tls_->receive(data, size) : bytes_moved(recv(socket_.get(), data, size, 0));
}

size_t Connection::receive_buffered(void* data, size_t size) {
  if (ahead_begin_ == ahead_end_) {
    if (tls_ || size >= kAhead) return receive(data, size);
    ahead_.resize(kAhead);
    ahead_end_ = receive(ahead_.data(), kAhead);
    ahead_begin_ = 0;
  }
  size = std::min(size, ahead_end_ - ahead_begin_);
  std::memcpy(data, ahead_.data() + ahead_begin_, size);
  ahead_begin_ += size;
  return size;
}

}  // namespace tutti
