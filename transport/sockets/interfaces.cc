#include "transport/sockets/interfaces.h"

#include <ifaddrs.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <filesystem>
#include <memory>

#include <fmt/format.h>

#include "core/error.h"

namespace tutti {
namespace {

// As in `Interface::megabits`. It asks the driver, since /sys may show another network namespace. A
// bridge or tunnel gets -1, because the speed that it reports is made up.
int speed_of(const std::string& name) {
  static constexpr std::array<std::string_view, 8> kVirtualDrivers{
      "bridge", "dummy", "geneve", "ipip", "openvswitch", "tun", "vxlan", "wireguard"};
  const Descriptor ioctl_socket(
      checked(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0), "open a socket"));
  const auto query = [&](auto& command) {
    ifreq request{};
    name.copy(request.ifr_name, IFNAMSIZ - 1);
    request.ifr_data = reinterpret_cast<char*>(&command);
    return ioctl(ioctl_socket.get(), SIOCETHTOOL, &request) == 0;
  };
  ethtool_drvinfo driver{};
  driver.cmd = ETHTOOL_GDRVINFO;
  if (query(driver) &&
      std::count(kVirtualDrivers.begin(), kVirtualDrivers.end(), driver.driver) > 0)
    return -1;
  ethtool_cmd link{};
  link.cmd = ETHTOOL_GSET;
  return query(link) ? std::max(0, static_cast<int>(ethtool_cmd_speed(&link))) : 0;
}

}  // namespace

std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      const Address address = Address::of(entry->ifa_addr);
      // Another host cannot use a link-local address without a scope ID of its own.
      if ((entry->ifa_flags & IFF_UP) == 0 || address.host().starts_with("fe80:")) continue;
      auto known = std::find_if(interfaces.begin(), interfaces.end(),
                                [&](const Interface& one) { return one.name == entry->ifa_name; });
      if (known == interfaces.end()) {
        const bool has_carrier = (entry->ifa_flags & IFF_RUNNING) != 0;
        known = interfaces.insert(
            known, {entry->ifa_name, {}, has_carrier ? speed_of(entry->ifa_name) : -1});
      }
      known->addresses.push_back(address);
    }
  }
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
  std::stable_sort(all.begin(), all.end(),
                   [](const Interface& a, const Interface& b) { return a.megabits > b.megabits; });
  // Only NICs known to be equally fast share the traffic: a slower one would delay the whole call.
  const size_t equally_fast = std::count_if(all.begin(), all.end(), [&](const Interface& one) {
    return one.megabits > 0 && one.megabits == all[0].megabits;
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

bool has_rdma_nic() {
  std::error_code none;
  return std::filesystem::directory_iterator("/sys/class/infiniband", none) !=
         std::filesystem::directory_iterator();
}

}  // namespace tutti
