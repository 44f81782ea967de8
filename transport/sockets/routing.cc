#include "transport/sockets/routing.h"

#include <linux/rtnetlink.h>

#include <array>
#include <cstring>

#include "core/wire.h"

namespace tutti {
namespace {

std::string route_attribute(uint16_t type, std::string_view value) {
  return encode(rtattr{static_cast<uint16_t>(RTA_LENGTH(value.size())), type}).append(value);
}

std::string route_request(const Address& to, const std::optional<Address>& from) {
  rtmsg route{};
  route.rtm_family = to.family();
  route.rtm_dst_len = 8 * to.ip().size();
  route.rtm_src_len = from ? route.rtm_dst_len : 0;
  std::string body = encode(route) + route_attribute(RTA_DST, to.ip());
  if (from) body += route_attribute(RTA_SRC, from->ip());
  const auto length = static_cast<uint32_t>(NLMSG_LENGTH(body.size()));
  return encode(nlmsghdr{length, RTM_GETROUTE, NLM_F_REQUEST, 0, 0}) + body;
}

}  // namespace

Egress egress_to(const Address& to, const std::optional<Address>& from) {
  if (to.is_loopback()) return {0, true};
  const Descriptor netlink =
      Descriptor::open([] { return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE); });
  const std::string request = route_request(to, from);
  struct {
    nlmsghdr header;
    rtmsg route;
    std::array<char, 1024> attributes;
  } reply{};
  // The kernel queues its reply before send returns.
  if (send(netlink.get(), request.data(), request.size(), 0) < 0 ||
      recv(netlink.get(), &reply, sizeof reply, MSG_DONTWAIT) < 0 ||
      reply.header.nlmsg_type != RTM_NEWROUTE)
    return {};
  Egress egress{0, reply.route.rtm_type == RTN_LOCAL};
  if (reply.route.rtm_type != RTN_UNICAST) return egress;
  auto left = static_cast<int>(std::min(RTM_PAYLOAD(&reply.header), reply.attributes.size()));
  for (auto* attribute = reinterpret_cast<rtattr*>(reply.attributes.data());
       RTA_OK(attribute, left); attribute = RTA_NEXT(attribute, left)) {
    if (attribute->rta_type == RTA_OIF)
      std::memcpy(&egress.interface, RTA_DATA(attribute), sizeof egress.interface);
  }
  return egress;
}

}  // namespace tutti
