#pragma once

// Stream sockets. Every one made here is non-blocking, and is left to no child process.

#include <poll.h>
#include <sys/socket.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/settings.h"
#include "transport/sockets/descriptor.h"

namespace tutti {

// An IPv4, IPv6 or Unix address.
struct Address {
  sockaddr_storage storage{};
  socklen_t length = 0;

  // A name in the abstract Unix namespace: it leaves no file, and exists on one host only.
  static Address local(uint64_t name);
  static Address of(const sockaddr* address);
  static Address of(const Descriptor& socket);
  // Throws `invalid_argument` if the name does not resolve.
  static std::vector<Address> resolve(const std::string& host, int port);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  bool is_loopback() const;
  std::string host() const;
  int port() const;
  Address with_port(int port) const;
  // As in "10.0.0.2 port 5000".
  std::string describe() const;

  template <class Archive>
  void fields(Archive& archive) {
    archive(length);
    archive.raw(&storage, length, sizeof storage);
  }
};

Descriptor listen_at(const Address& address);
// At a free one of `ports`. Empty if the address cannot be used, as an IPv6 one at first.
Descriptor listen_within(const Address& address, PortRange ports);

// Empty when no connection is waiting. Local connections from other users are dropped.
Descriptor accept_from(const Descriptor& listener);

// The socket takes no bytes until it is connected. Throws `peer_lost` where that fails at once.
Descriptor start_connecting(const Address& address);
// Empty, with errno set, when nobody answers by the deadline.
Descriptor connect_to(const Address& address, Deadline deadline);

// Has the kernel probe the other host often enough to notice `silence`. That host's kernel answers
// for a stopped process too.
void keep_alive(const Descriptor& socket, milliseconds silence);
// How long the other host has said nothing, if several packets to it are unanswered. Else zero.
milliseconds time_unanswered(const Descriptor& socket);

// Sleeps until one of `descriptors` is ready, for at most `time`.
bool poll_for(std::span<pollfd> descriptors, std::chrono::microseconds time);
bool poll_for(const Descriptor& descriptor, short events, std::chrono::microseconds time);

// Sends `bytes`, and `payload` if there is one, as the first message on a local socket. False while
// this user has too many descriptors on their way.
bool send_with_descriptor(const Descriptor& socket, std::string_view bytes,
                          const Descriptor& payload);
// As recv(2), and takes the descriptor that came with the bytes, if the process has room for it.
ssize_t receive_with_descriptor(const Descriptor& socket, std::span<std::byte> bytes,
                                Descriptor& payload);

// Whether a failed send or receive only has to be tried again.
bool would_block();
// A `peer_lost` for an errno, or with 0 for the end of the stream.
struct BrokenStream : Error {
  explicit BrokenStream(int error);
  int number;
};
[[noreturn]] inline void fail_broken_stream(int error) { throw BrokenStream(error); }

}  // namespace tutti
