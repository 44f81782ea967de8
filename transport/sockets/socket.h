#pragma once

// Thin wrappers over TCP and Unix stream sockets. Every socket made here is non-blocking, and no
// child process inherits it.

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
  // The other end's. It has no family once the connection has broken.
  static Address of_peer(const Descriptor& socket);
  // Throws `invalid_argument` if the name does not resolve.
  static std::vector<Address> resolve(const std::string& host, int port);

  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  int family() const { return storage.ss_family; }
  bool is_loopback() const;
  // An IPv6 link-local address holds on one interface, whose index on this host is its scope.
  bool is_link_local() const;
  unsigned scope() const;
  Address with_scope(unsigned scope) const;
  // The IP address as its 4 or 16 bytes.
  std::string_view ip() const;
  Address with_ip(std::string_view ip) const;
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

// What a connection is bound to. The routing table decides what is left empty.
struct Source {
  std::optional<Address> address{};
  std::string device{};
};

void set_option(const Descriptor& socket, int level, int option, int value = 1);
// Makes the socket send and receive by that interface alone. Returns whether the kernel allows it.
bool bind_to_device(const Descriptor& socket, const std::string& device);

Descriptor listen_at(const Address& address);
// Listens at any free port of `ports`. Empty if the address cannot be bound, as while a new IPv6
// address is still tentative.
Descriptor listen_within(const Address& address, PortRange ports);

// Empty when no connection is waiting, or the next one has already failed. Unix connections from
// other users are dropped.
Descriptor accept_from(const Descriptor& listener);

// Starts a non-blocking connect; sends would block until it finishes. Throws `peer_lost` if it
// fails at once.
Descriptor start_connecting(const Address& address, const Source& source);
// Whether that connect has finished. Throws `peer_lost` if it has failed.
bool has_connected(const Descriptor& socket);
// Waits for the connection. Empty, with errno set, if it is refused or the deadline passes.
Descriptor connect_to(const Address& address, Deadline deadline);

// Sleeps until one of `descriptors` is ready, for at most `time`.
bool poll_for(std::span<pollfd> descriptors, std::chrono::microseconds time);
bool poll_for(const Descriptor& descriptor, short events, std::chrono::microseconds time);

// Sends `bytes`, and `payload` if there is one (SCM_RIGHTS), as the first message on a Unix socket.
// Returns false while this user has too many descriptors in flight; try again later.
bool send_with_descriptor(const Descriptor& socket, std::string_view bytes,
                          const Descriptor& payload);
// As recv(2). `payload` gets the descriptor that came with the bytes, and is empty if none did or
// the process is at its limit of descriptors.
ssize_t receive_with_descriptor(const Descriptor& socket, std::span<std::byte> bytes,
                                Descriptor& payload);

// Whether errno says that a failed send or receive only has to be tried again.
bool would_block();
// A `peer_lost` error that keeps its errno in `number`, or 0 for the end of the stream.
struct BrokenStream : Error {
  explicit BrokenStream(int error);
  int number;
};
[[noreturn]] inline void fail_broken_stream(int error) { throw BrokenStream(error); }

}  // namespace tutti
