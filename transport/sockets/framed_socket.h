#pragma once

// Message framing for control traffic: the rendezvous, the monitors and UCX's address exchange.

#include <optional>
#include <string>
#include <string_view>

#include "transport/sockets/connection.h"

namespace tutti {

// Sends and receives frames: a 32-bit length, then that many bytes. Nothing here blocks.
class FramedSocket {
 public:
  FramedSocket() = default;
  // Receiving a frame longer than `limit` closes the socket.
  FramedSocket(Connection connection, size_t limit)
      : connection_(std::move(connection)), limit_(limit) {}

  // Queues the frame and sends what the socket takes.
  void send(std::string_view frame);
  // Sends more of the queue, and returns whether it is empty. A broken socket discards the queue.
  bool flush();
  // The next frame, if all of it has arrived. Reads nothing beyond that frame.
  std::optional<std::string> receive();
  void close() { connection_ = Connection(); }

  // False once `receive` has found the end of the stream or an error.
  bool is_open() const { return static_cast<bool>(connection_); }
  // After the stream has ended: whether everything that the peer sent was received, in whole
  // frames. A TCP reset may discard data, so it does not count.
  bool ended_in_order() const { return ended_in_order_; }
  // After the stream has ended: whether the kernel closed it because the peer was silent.
  bool ended_in_silence() const { return ended_in_silence_; }
  const Descriptor& socket() const { return connection_.socket(); }
  pollfd interest() const {
    return {connection_.socket().get(),
            static_cast<short>(outgoing_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
  }

 private:
  bool read_up_to(size_t bytes);

  Connection connection_;
  size_t limit_ = 0;
  bool ended_in_order_ = false;
  bool ended_in_silence_ = false;
  std::string incoming_;
  std::string outgoing_;
};

}  // namespace tutti
