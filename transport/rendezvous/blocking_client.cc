#include "transport/rendezvous/blocking_client.h"

#include "core/error.h"

namespace tutti {

// It polls first, since a launcher's socket may be a blocking one.
template <class Move>
size_t BlockingClient::persist(short event, const Countdown& deadline, Move move) {
  do {
    try {
      const size_t moved =
          poll_for(connection_.socket(), event, deadline.next_sleep()) ? move() : 0;
      if (moved > 0) return moved;
    } catch (const Error& error) {
      fail(ErrorCode::system, "lost {}: {}", server_, message_of(error));
    }
  } while (!deadline.is_over());
  fail(ErrorCode::timeout, "{} did not answer in time", server_);
}

void BlockingClient::say(std::string_view bytes, const Countdown& deadline) {
  while (!bytes.empty()) {
    bytes.remove_prefix(persist(POLLOUT, deadline, [&] {
      return connection_.send({}, {bytes.data(), bytes.size()});
    }));
  }
}

std::string BlockingClient::hear(size_t bytes, const Countdown& deadline) {
  std::string heard;
  while (heard.size() < bytes) {
    char block[16384];
    heard.append(block, persist(POLLIN, deadline, [&] {
                   return connection_.receive(block, std::min(sizeof block, bytes - heard.size()));
                 }));
  }
  return heard;
}

std::string BlockingClient::hear_line(size_t limit, const Countdown& deadline) {
  std::string line;
  while (!(line += hear(1, deadline)).ends_with('\n')) {
    if (line.size() > limit) reject("a line that is too long");
  }
  line.pop_back();
  return line;
}

void BlockingClient::reject(std::string_view what) const {
  fail(ErrorCode::system, "{} sent {}", server_, what);
}

}  // namespace tutti
