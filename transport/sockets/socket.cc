#include "transport/sockets/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstring>
#include <memory>
#include <system_error>
#include <thread>

#include "core/error.h"
#include "core/hash.h"

namespace tutti {
namespace {

// listen(2) cuts this to net.core.somaxconn. SOMAXCONN is only 128 in glibc 2.28.
constexpr int kMaxBacklog = INT_MAX;

Descriptor open_socket(const Address& address) {
  Descriptor result = Descriptor::unshared(
      [&] { return socket(address.family(), SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  if (!result) fail_errno("open a socket");
  // Accepted sockets inherit this from their listener.
  if (address.family() != AF_UNIX) set_option(result, IPPROTO_TCP, TCP_NODELAY);
  return result;
}

// Unix sockets pass shared memory, which no other user may get.
bool is_other_user(const Descriptor& socket) {
  if (Address::of(socket).family() != AF_UNIX) return false;
  ucred peer{};
  socklen_t length = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) < 0 ||
         peer.uid != geteuid();
}

// A TCP socket connects to itself if its ephemeral port happens to be the port that it dials.
bool is_self_connected(const Descriptor& socket, const Address& remote) {
  const Address own = Address::of(socket);
  return own.length == remote.length && std::memcmp(own.get(), remote.get(), own.length) == 0;
}

// Empty, with errno set, on failure.
Descriptor try_listening(const Address& address) {
  Descriptor listener = open_socket(address);
  set_option(listener, SOL_SOCKET, SO_REUSEADDR);
  if (address.family() == AF_INET6) set_option(listener, IPPROTO_IPV6, IPV6_V6ONLY);
  if (bind(listener.get(), address.get(), address.length) == 0 &&
      listen(listener.get(), kMaxBacklog) == 0) {
    return listener;
  }
  const int error = errno;
  listener = Descriptor();
  errno = error;
  return {};
}

// Whether accept(2) has only passed on an error of the new connection.
bool is_callers_error(int error) {
  constexpr std::array kErrors{ECONNABORTED, ENETDOWN,   EPROTO,      ENOPROTOOPT,  EHOSTDOWN,
                               ENONET,       EOPNOTSUPP, ENETUNREACH, EHOSTUNREACH, ETIMEDOUT};
  return std::count(kErrors.begin(), kErrors.end(), error) > 0;
}

void bind_source(const Descriptor& socket, const Source& source) {
  if (!source.device.empty() && !bind_to_device(socket, source.device)) fail_broken_stream(errno);
  if (!source.address) return;
  // Leaves the port to connect(2), which can use one port for many destinations. Only a hint.
  const int on = 1;
  setsockopt(socket.get(), IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, &on, sizeof on);
  if (bind(socket.get(), source.address->get(), source.address->length) < 0)
    fail_broken_stream(errno);
}

// A message for sendmsg(2) or recvmsg(2), with room for one descriptor.
struct DescriptorMessage {
  iovec part;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
  msghdr header{nullptr, 0, &part, 1, control, sizeof control, 0};
};

}  // namespace

Address Address::local(uint64_t name) {
  const std::string path = fmt::format("tutti-{:016x}", name);
  Address address;
  auto& unix_address = reinterpret_cast<sockaddr_un&>(address.storage);
  unix_address.sun_family = AF_UNIX;
  path.copy(unix_address.sun_path + 1, path.size());
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + path.size());
  return address;
}

Address Address::of(const sockaddr* address) {
  Address result;
  result.length = address->sa_family == AF_INET6 ? sizeof(sockaddr_in6) : sizeof(sockaddr_in);
  std::memcpy(&result.storage, address, result.length);
  return result;
}

Address Address::of(const Descriptor& socket) {
  Address address;
  address.length = sizeof address.storage;
  checked(getsockname(socket.get(), reinterpret_cast<sockaddr*>(&address.storage), &address.length),
          "read a socket's address");
  return address;
}

Address Address::of_peer(const Descriptor& socket) {
  Address address;
  address.length = sizeof address.storage;
  getpeername(socket.get(), reinterpret_cast<sockaddr*>(&address.storage), &address.length);
  return address;
}

std::vector<Address> Address::resolve(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* first = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &first)) {
    throw_invalid("cannot resolve the host {}: {}", in_quotes(host), gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(first, freeaddrinfo);
  std::vector<Address> addresses;
  for (const addrinfo* entry = first; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(of(entry->ai_addr));
  }
  return addresses;
}

bool Address::is_loopback() const { return host().starts_with("127.") || host() == "::1"; }

bool Address::is_link_local() const {
  return family() == AF_INET6 &&
         IN6_IS_ADDR_LINKLOCAL(&reinterpret_cast<const sockaddr_in6&>(storage).sin6_addr);
}

unsigned Address::scope() const {
  return reinterpret_cast<const sockaddr_in6&>(storage).sin6_scope_id;
}

Address Address::with_scope(unsigned scope) const {
  Address result = *this;
  if (family() == AF_INET6) reinterpret_cast<sockaddr_in6&>(result.storage).sin6_scope_id = scope;
  return result;
}

std::string_view Address::ip() const {
  const auto* bytes = reinterpret_cast<const char*>(&storage);
  if (family() == AF_INET6) return {bytes + offsetof(sockaddr_in6, sin6_addr), sizeof(in6_addr)};
  return {bytes + offsetof(sockaddr_in, sin_addr), sizeof(in_addr)};
}

Address Address::with_ip(std::string_view ip) const {
  Address result = *this;
  ip.copy(const_cast<char*>(result.ip().data()), result.ip().size());
  return result;
}

std::string Address::host() const {
  char text[NI_MAXHOST] = "";
  getnameinfo(get(), length, text, sizeof text, nullptr, 0, NI_NUMERICHOST);
  return text;
}

// The port lies at the same place in both families.
int Address::port() const { return ntohs(reinterpret_cast<const sockaddr_in&>(storage).sin_port); }

Address Address::with_port(int port) const {
  Address result = *this;
  reinterpret_cast<sockaddr_in&>(result.storage).sin_port = htons(static_cast<uint16_t>(port));
  return result;
}

std::string Address::describe() const {
  return family() == AF_UNIX ? "a local socket" : fmt::format("{} port {}", host(), port());
}

void set_option(const Descriptor& socket, int level, int option, int value) {
  checked(setsockopt(socket.get(), level, option, &value, sizeof value), "set a socket option");
}

bool bind_to_device(const Descriptor& socket, const std::string& device) {
  return setsockopt(socket.get(), SOL_SOCKET, SO_BINDTODEVICE, device.data(), device.size()) == 0;
}

Descriptor listen_at(const Address& address) {
  const std::string action = "listen on " + address.describe();
  Descriptor listener = try_listening(address);
  if (!listener) fail_errno(action);
  return listener;
}

Descriptor listen_within(const Address& address, PortRange ports) {
  const int count = ports.last - ports.first + 1;
  const uint64_t start = random_word() % count;  // So that a host's ranks rarely collide.
  for (int i = 0; i < count; ++i) {
    const int port = ports.first + static_cast<int>((start + i) % count);
    if (Descriptor listener = try_listening(address.with_port(port))) return listener;
    if (errno == EADDRNOTAVAIL) return {};
    if (errno != EADDRINUSE && errno != EACCES) fail_errno("listen for other ranks");
  }
  fail(ErrorCode::system,
       "no port from {} to {} is free on {}: TUTTI_PORTS needs one for each rank of a host, "
       "times the connects that it has open (in PyTorch, the process groups)",
       ports.first, ports.last, address.host());
}

Descriptor accept_from(const Descriptor& listener) {
  // Poll first: in a process that is out of descriptors, accept4 fails even if no client waits.
  while (poll_for(listener, POLLIN, 0us)) {
    Descriptor socket = Descriptor::unshared(
        [&] { return accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
    if (socket && !is_other_user(socket)) return socket;
    if (!socket && (would_block() || is_callers_error(errno))) return {};
    if (!socket) fail_errno("accept a connection");
  }
  return {};
}

Descriptor start_connecting(const Address& address, const Source& source) {
  Descriptor socket;
  try {
    socket = open_socket(address);
  } catch (const Error&) {
    if (errno == EAFNOSUPPORT) fail_broken_stream(errno);
    throw;
  }
  // A dead address then fails within 15 seconds, not 2 minutes.
  if (address.family() != AF_UNIX) set_option(socket, IPPROTO_TCP, TCP_SYNCNT, 3);
  bind_source(socket, source);
  if (connect(socket.get(), address.get(), address.length) < 0 && errno != EINPROGRESS)
    fail_broken_stream(errno);
  if (is_other_user(socket) || is_self_connected(socket, address)) fail_broken_stream(ECONNREFUSED);
  return socket;
}

bool has_connected(const Descriptor& socket) {
  if (!poll_for(socket, POLLOUT, 0us)) return false;
  int error = 0;
  socklen_t length = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  if (error != 0) fail_broken_stream(error);
  return true;
}

Descriptor connect_to(const Address& address, Deadline deadline) {
  Descriptor socket = open_socket(address);
  int error = 0;
  // A Unix listener with a full backlog gives EAGAIN, where TCP would retry by itself.
  while ((error = connect(socket.get(), address.get(), address.length) < 0 ? errno : 0) == EAGAIN &&
         Clock::now() < deadline) {
    std::this_thread::sleep_for(1ms);
  }
  if (error == EINPROGRESS) {
    error = ETIMEDOUT;
    bool ready = false;
    do {
      ready = poll_for(socket, POLLOUT, time_left(deadline));
    } while (!ready && Clock::now() < deadline);
    socklen_t length = sizeof error;
    if (ready) getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  }
  if (error == 0 && (is_other_user(socket) || is_self_connected(socket, address)))
    error = ECONNREFUSED;
  if (error == 0) return socket;
  socket = Descriptor();
  errno = error;
  return {};
}

bool poll_for(std::span<pollfd> descriptors, std::chrono::microseconds time) {
  const timespec limit{time / 1s, (time % 1s).count() * 1000};
  return ppoll(descriptors.data(), descriptors.size(), &limit, nullptr) > 0;
}

bool poll_for(const Descriptor& descriptor, short events, std::chrono::microseconds time) {
  pollfd entry{descriptor.get(), events, 0};
  return poll_for({&entry, 1}, time);
}

bool send_with_descriptor(const Descriptor& socket, std::string_view bytes,
                          const Descriptor& payload) {
  DescriptorMessage message{{const_cast<char*>(bytes.data()), bytes.size()}};
  const int number = payload.get();
  cmsghdr* control = CMSG_FIRSTHDR(&message.header);
  control->cmsg_level = SOL_SOCKET;
  control->cmsg_type = SCM_RIGHTS;
  control->cmsg_len = CMSG_LEN(sizeof number);
  std::memcpy(CMSG_DATA(control), &number, sizeof number);
  if (!payload) message.header.msg_controllen = 0;
  // A peer that is gone is for the monitor to report.
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) >= 0 || errno == EPIPE ||
      errno == ECONNRESET)
    return true;
  if (errno != ETOOMANYREFS) fail_errno("pass a descriptor to another rank");
  return false;
}

ssize_t receive_with_descriptor(const Descriptor& socket, std::span<std::byte> bytes,
                                Descriptor& payload) {
  DescriptorMessage message{{bytes.data(), bytes.size()}};
  ssize_t got = 0;
  payload = Descriptor::open([&] {
    int number = -1;
    got = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
    if (const cmsghdr* control = got > 0 ? CMSG_FIRSTHDR(&message.header) : nullptr)
      std::memcpy(&number, CMSG_DATA(control), sizeof number);
    return number;
  });
  return got;
}

bool would_block() { return errno == EAGAIN || errno == EINTR; }

BrokenStream::BrokenStream(int error)
    : Error(ErrorCode::peer_lost,
            error == 0 ? "the connection was closed" : std::generic_category().message(error)),
      number(error) {}

}  // namespace tutti
