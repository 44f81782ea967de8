#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "transport/sockets/connection.h"

namespace tutti {

// Control messages with a length in front, over a connection. Nothing here blocks.
class FramedSocket {
 public:
  FramedSocket() = default;
  // A frame longer than `limit` closes the socket.
  FramedSocket(Connection connection, size_t limit)
      : connection_(std::move(connection)), limit_(limit) {}

  // Queues the frame and sends what the socket takes.
  void send(std::string_view frame);
  // Returns whether the queue is now empty. A broken socket empties it.
  bool flush();
  // The next whole frame. Reads nothing beyond it.
  std::optional<std::string> receive();
  void close() { connection_ = Connection(); }

  // False once `receive` has met the end of the stream.
  bool is_open() const { return static_cast<bool>(connection_); }
  // Once it has: whether that came after all that the other end had sent, and not in a frame.
  bool ended_in_order() const { return ended_in_order_; }
  const Descriptor& socket() const { return connection_.socket(); }
  pollfd interest() const {
    return {connection_.socket().get(),
            static_cast<short>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
  }
  Descriptor release() { return connection_.release(); }

 private:
  bool read_up_to(size_t bytes);

  Connection connection_;
  size_t limit_ = 0;
  bool ended_in_order_ = false;
  std::string incoming_;
  std::string outgoing_;
};

}  // namespace tutti
