#include "transport/rendezvous/blocking_client.h"

#include "core/error.h"

namespace tutti {

// Repeats `transfer` until it moves some bytes. Polls first, since a socket inherited from the
// launcher may be in blocking mode.
template <class Transfer>
size_t BlockingClient::transfer_some(short event, const Countdown& deadline, Transfer transfer) {
  do {
    try {
      const size_t moved =
          poll_for(connection_.socket(), event, deadline.next_sleep()) ? transfer() : 0;
      if (moved > 0) return moved;
    } catch (const Error& error) {
      fail(ErrorCode::system, "lost {}: {}", server_, message_of(error));
    }
  } while (!deadline.is_over());
  fail(ErrorCode::timeout, "{} did not answer in time", server_);
}

void BlockingClient::write(std::string_view bytes, const Countdown& deadline) {
  while (!bytes.empty()) {
    bytes.remove_prefix(transfer_some(POLLOUT, deadline, [&] {
      return connection_.send({}, {bytes.data(), bytes.size()});
    }));
  }
}

std::string BlockingClient::read(size_t bytes, const Countdown& deadline) {
  std::string received;
  while (received.size() < bytes) {
    char block[16384];
    const size_t wanted = std::min(sizeof block, bytes - received.size());
    const auto receive = [&] { return connection_.receive(block, wanted); };
    received.append(block, transfer_some(POLLIN, deadline, receive));
  }
  return received;
}

std::string BlockingClient::read_line(size_t limit, const Countdown& deadline) {
  std::string line;
  while (!(line += read(1, deadline)).ends_with('\n')) {
    if (line.size() > limit) reject("a line that is too long");
  }
  line.pop_back();
  return line;
}

void BlockingClient::reject(std::string_view what) const {
  fail(ErrorCode::system, "{} sent {}", server_, what);
}

}  // namespace tutti
