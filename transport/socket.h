#pragma once

// Stream sockets. Every one made here is non-blocking and closes on exec.

#include <poll.h>
#include <sys/socket.h>

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/clock.h"
#include "transport/descriptor.h"

namespace tutti {

// An IPv4, IPv6 or Unix address.
struct Address {
  sockaddr_storage storage{};
  socklen_t length = 0;
  uint32_t padding = 0;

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
};

Descriptor listen_on(const Address& address);

// Empty when no connection is waiting. Local connections from other users are dropped.
Descriptor accept_from(const Descriptor& listener);

// Empty, with errno set, when nobody answers by the deadline.
Descriptor connect_to(const Address& address, Deadline deadline);

// Sleeps until one of `descriptors` is ready, for at most `time`.
bool poll_for(std::span<pollfd> descriptors, std::chrono::microseconds time);
bool poll_for(const Descriptor& descriptor, short events, std::chrono::microseconds time);

// Hands `payload` to the process at the other end of a new local socket.
void send_descriptor(const Descriptor& socket, int payload);
// Nothing while it has not arrived; an empty Descriptor if it never will.
std::optional<Descriptor> receive_descriptor(const Descriptor& socket);

// Whether a failed send or receive only has to be tried again.
bool would_block();

}  // namespace tutti
