#pragma once

#include <sys/socket.h>

#include <array>
#include <cstdlib>
#include <string_view>

#include "core/error.h"
#include "transport/sockets/descriptor.h"

namespace tutti::fuzz {

inline std::array<Descriptor, 2> socket_pair() {
  std::array<int, 2> ends{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()), "make sockets");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

// The other end of `far` reads `bytes`, and then the end of the stream.
inline void feed(const Descriptor& far, std::string_view bytes) {
  send(far.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(far.get(), SHUT_WR);
}

// Junk may cause an Error, and nothing else.
template <class Parse>
void survive(Parse parse) {
  try {
    parse();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace tutti::fuzz
