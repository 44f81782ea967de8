#pragma once

// Helpers that pass a fuzzer's input to code that reads from a socket.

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

// Makes the other end of `socket` read `bytes`, and then the end of the stream.
inline void feed(const Descriptor& socket, std::string_view bytes) {
  send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  shutdown(socket.get(), SHUT_WR);
}

// Bad input may throw an Error. Any other exception, or a crash, is a finding.
template <class Parse>
void ignore_errors(Parse parse) {
  try {
    parse();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace tutti::fuzz
