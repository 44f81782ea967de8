#include "transport/sockets/interfaces.h"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <memory>
#include <tuple>

#include <fmt/format.h>

#include "core/error.h"
#include "transport/sockets/steering.h"

namespace tutti {
namespace {

// Sets `megabits` and `is_veth`. It asks the driver, since /sys may show another network namespace.
void read_link(Interface& interface) {
  static constexpr std::array<std::string_view, 8> kVirtualDrivers{
      "bridge", "dummy", "geneve", "ipip", "openvswitch", "tun", "vxlan", "wireguard"};
  const Descriptor ioctl_socket(
      checked(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket"));
  const auto query = [&](auto& command) {
    ifreq request{};
    interface.name.copy(request.ifr_name, IFNAMSIZ - 1);
    request.ifr_data = reinterpret_cast<char*>(&command);
    return ioctl(ioctl_socket.get(), SIOCETHTOOL, &request) == 0;
  };
  ethtool_drvinfo driver{};
  driver.cmd = ETHTOOL_GDRVINFO;
  const std::string_view kind = query(driver) ? driver.driver : "";
  interface.is_veth = kind == "veth" || kind == "netkit";
  if (std::count(kVirtualDrivers.begin(), kVirtualDrivers.end(), kind) > 0) return;
  ethtool_cmd link{};
  link.cmd = ETHTOOL_GSET;
  interface.megabits = query(link) ? std::max(0, static_cast<int>(ethtool_cmd_speed(&link))) : 0;
}

// Higher is better.
auto preference_for(const Interface& interface) {
  return std::tuple(interface.megabits >= 0, !interface.is_veth, interface.megabits);
}

}  // namespace

bool Subnet::contains(const Address& address) const {
  if (address.family() != own.family()) return false;
  for (size_t i = 0; i < own.ip().size(); ++i) {
    if (((own.ip()[i] ^ address.ip()[i]) & netmask.ip()[i]) != 0) return false;
  }
  return true;
}

bool Interface::has_address(const Address& address) const {
  return std::any_of(addresses.begin(), addresses.end(),
                     [&](const Address& one) { return one.ip() == address.ip(); });
}

const Subnet* Interface::subnet_of(const Address& address) const {
  const auto found = std::find_if(subnets.begin(), subnets.end(),
                                  [&](const Subnet& one) { return one.contains(address); });
  return found == subnets.end() ? nullptr : &*found;
}

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  const auto find = [&](const char* name) {
    return std::find_if(interfaces.begin(), interfaces.end(),
                        [&](const Interface& one) { return one.name == name; });
  };
  std::vector<const ifaddrs*> link_local;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
          (entry->ifa_flags & IFF_UP) == 0)
        continue;
      const Address address = Address::of(entry->ifa_addr);
      // Every interface has such an address, so it does not show that the interface is in use.
      if (address.is_link_local()) {
        link_local.push_back(entry);
        continue;
      }
      auto known = find(entry->ifa_name);
      if (known == interfaces.end()) {
        const unsigned index = if_nametoindex(entry->ifa_name);
        // An address with a label, such as eth0:1, can be named, but brings no bandwidth of its
        // own.
        const bool is_label = std::any_of(interfaces.begin(), interfaces.end(),
                                          [&](const Interface& one) { return one.index == index; });
        known = interfaces.insert(known, {entry->ifa_name, {}, -1});
        known->index = index;
        if ((entry->ifa_flags & IFF_RUNNING) != 0 && !is_label) read_link(*known);
      }
      known->addresses.push_back(address);
      known->subnets.push_back({address, Address::of(entry->ifa_netmask)});
    }
  }
  for (const ifaddrs* entry : link_local) {
    if (const auto known = find(entry->ifa_name); known != interfaces.end())
      known->link_local = Address::of(entry->ifa_addr);
  }
  for (Interface& interface : interfaces)
    interface.steering = choose_steering(interface, interfaces);
  return interfaces;
}

Interfaces choose_interfaces(std::vector<Interface> all, const std::vector<std::string>& named) {
  if (named.size() > kMaxNics)
    throw_invalid("TUTTI_INTERFACE names {} interfaces; the most is {}", named.size(), kMaxNics);
  Interfaces chosen{{}, named.size()};
  for (const std::string& name : named) {
    const auto found = std::find_if(all.begin(), all.end(),
                                    [&](const Interface& one) { return one.name == name; });
    if (found == all.end()) {
      std::vector<std::string> names(all.size());
      std::transform(all.begin(), all.end(), names.begin(), [](auto& one) { return one.name; });
      throw_invalid("TUTTI_INTERFACE names {}; the interfaces that are up are {}", in_quotes(name),
                    fmt::join(names, ", "));
    }
    chosen.all.push_back(*found);
  }
  if (!named.empty()) return chosen;

  std::erase_if(all, [](const Interface& one) { return one.is_loopback(); });
  if (all.empty()) return loopback_only();
  std::stable_sort(all.begin(), all.end(), [](const Interface& a, const Interface& b) {
    return preference_for(a) > preference_for(b);
  });
  // Only NICs known to be equally fast share the traffic: a slower one would delay the whole call.
  const size_t equally_fast = std::count_if(all.begin(), all.end(), [&](const Interface& one) {
    return one.megabits > 0 && preference_for(one) == preference_for(all[0]);
  });
  return {all, std::clamp<size_t>(equally_fast, 1, kMaxNics)};
}

Interfaces loopback_only() {
  for (Interface& interface : list_interfaces()) {
    std::erase_if(interface.addresses, [](const Address& one) { return !one.is_loopback(); });
    if (interface.addresses.empty()) continue;
    interface.addresses.resize(1);
    return {{interface}};
  }
  fail(ErrorCode::system, "the loopback interface is down");
}

}  // namespace tutti
