#pragma once

// Stream sockets. Every one made here is non-blocking, and is left to no child process.

#include <poll.h>
#include <sys/socket.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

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

// Hands `payload` to the process at the other end of a new local socket.
void send_descriptor(const Descriptor& socket, int payload);
// Nothing while it has not arrived; an empty Descriptor if it never will.
std::optional<Descriptor> receive_descriptor(const Descriptor& socket);

// Whether a failed send or receive only has to be tried again.
bool would_block();
// Throws `peer_lost` for an errno, or with 0 for the end of the stream.
[[noreturn]] void fail_broken_stream(int error);

}  // namespace tutti
