#include "transport/sockets/steering.h"

#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <fstream>

#include "transport/sockets/routing.h"

namespace tutti {
namespace {

// Enough nearby addresses to find one that is neither this host's nor a broadcast address.
constexpr int kNeighboursAsked = 2 * kMaxNics;

// Whether packets from the NIC's address to its subnet leave by that NIC.
bool is_routed_by_source(const Interface& nic) {
  const Subnet& subnet = nic.subnets[0];
  for (int flip = 1; flip <= kNeighboursAsked; ++flip) {
    std::string ip(subnet.own.ip());
    ip.back() = static_cast<char>(ip.back() ^ flip);
    const Address neighbour = subnet.own.with_ip(ip);
    const Egress egress = subnet.contains(neighbour) ? egress_to(neighbour, subnet.own) : Egress();
    if (egress.interface != 0) return egress.interface == nic.index;
  }
  return false;
}

// The kernel uses the higher of a NIC's own value and that for `all`.
int ipv4_sysctl(const Interface& nic, std::string_view name) {
  int highest = 0;
  for (const std::string& scope : {nic.name, std::string("all")}) {
    int value = 0;
    std::ifstream(fmt::format("/proc/sys/net/ipv4/conf/{}/{}", scope, name)) >> value;
    highest = std::max(highest, value);
  }
  return highest;
}

// Whether ARP leads only the NIC's own packets to it, and the reverse-path filter lets them in.
bool receives_own_packets(const Interface& nic) {
  const int arp_ignore = ipv4_sysctl(nic, "arp_ignore");
  return nic.subnets[0].own.family() == AF_INET && (arp_ignore == 1 || arp_ignore == 2) &&
         ipv4_sysctl(nic, "arp_announce") == 2 && ipv4_sysctl(nic, "rp_filter") != 1;
}

// Before Linux 5.7 that takes a privilege.
bool may_bind_to(const Interface& nic) {
  const Descriptor trial =
      Descriptor::open([] { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  return bind_to_device(trial, nic.name);
}

// The index of the interface at which an accepted IPv4 connection arrived, or 0.
unsigned arrival_interface(const Descriptor& socket) {
  set_option(socket, IPPROTO_IP, IP_PKTINFO);
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(in_pktinfo))]{};
  socklen_t length = sizeof control;
  getsockopt(socket.get(), IPPROTO_IP, IP_PKTOPTIONS, control, &length);
  in_pktinfo packet{};
  std::memcpy(&packet, CMSG_DATA(reinterpret_cast<cmsghdr*>(control)), sizeof packet);
  return packet.ipi_ifindex;
}

}  // namespace

Steering choose_steering(const Interface& nic, const std::vector<Interface>& all) {
  std::vector<Interface> sharing{nic};
  std::copy_if(all.begin(), all.end(), std::back_inserter(sharing), [&](const Interface& other) {
    return other.index != nic.index && other.subnets[0].contains(nic.subnets[0].own) &&
           nic.subnets[0].contains(other.subnets[0].own);
  });
  if (sharing.size() == 1 || std::all_of(sharing.begin(), sharing.end(), is_routed_by_source))
    return Steering::routes;
  if (std::all_of(sharing.begin(), sharing.end(), receives_own_packets) && may_bind_to(nic))
    return Steering::device;
  return nic.link_local ? Steering::link_local : Steering::none;
}

// The caller's routes may lead to another NIC. Such a connection stays unbound.
void steer_accepted(const Descriptor& socket, const Interface& nic) {
  if (nic.steering != Steering::device) return;
  const Address peer = Address::of_peer(socket);
  if (nic.subnets[0].contains(peer) && !egress_to(peer).is_local &&
      arrival_interface(socket) == nic.index)
    bind_to_device(socket, nic.name);
}

}  // namespace tutti
