#include "transport/tcp/tcp_transport.h"

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "transport/topology/topology.h"

namespace tutti {
namespace {

size_t bytes_moved(ssize_t result) {
  if (result > 0) return static_cast<size_t>(result);
  if (result < 0 && would_block()) return 0;
  fail(ErrorCode::peer_lost, "{}",
       result == 0 ? "the connection was closed" : std::generic_category().message(errno));
}

}  // namespace

TcpTransport::TcpTransport(Lines lines, int card, std::string interface)
    : lines_(std::move(lines)),
      card_(card),
      interface_(std::move(interface)),
      sockets_(lines_.job_ranks.size()) {}

std::string TcpTransport::pci_bus_id() const {
  return Topology::of_this_host().bus_id_of(interface_);
}

bool TcpTransport::is_linked(int peer) {
  if (!sockets_[peer]) sockets_[peer] = lines_.link(peer, card_);
  return static_cast<bool>(sockets_[peer]);
}

size_t TcpTransport::send(int peer, Bytes head, Bytes body) {
  if (!is_linked(peer)) return 0;
  iovec parts[]{{const_cast<void*>(head.data), head.size},
                {const_cast<void*>(body.data), body.size}};
  const msghdr message{nullptr, 0, parts, 2, nullptr, 0, 0};
  return bytes_moved(sendmsg(sockets_[peer].get(), &message, MSG_NOSIGNAL));
}

size_t TcpTransport::receive(int peer, void* data, size_t size) {
  return is_linked(peer) ? bytes_moved(recv(sockets_[peer].get(), data, size, 0)) : 0;
}

Transport::Wakeup TcpTransport::arm(int peer, bool sending) {
  return {sockets_[peer].get(), static_cast<short>(sending ? POLLOUT : POLLIN)};
}

}  // namespace tutti
