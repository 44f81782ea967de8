#include "transport/sockets/connection.h"

#include <cerrno>
#include <cstring>

#include "core/types.h"

namespace tutti {
namespace {

constexpr size_t kReadAhead = 4 * kKiB + 64;

// Interprets the result of sendmsg(2) or recv(2).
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
  if (buffer_begin_ == buffer_end_) {
    if (tls_ || size >= kReadAhead) return receive(data, size);
    buffer_.resize(kReadAhead);
    buffer_end_ = receive(buffer_.data(), kReadAhead);
    buffer_begin_ = 0;
  }
  size = std::min(size, buffer_end_ - buffer_begin_);
  std::memcpy(data, buffer_.data() + buffer_begin_, size);
  buffer_begin_ += size;
  return size;
}

}  // namespace tutti
