#include "transport/interfaces.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <memory>
#include <set>

#include <fmt/format.h>

#include "core/error.h"

namespace tutti {
namespace {

// One entry per usable address, IPv4 first.
std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  checked(getifaddrs(&first), "list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
      const Address address = Address::of(entry->ifa_addr);
      // A link-local address means nothing to another host without that host's own scope.
      if ((entry->ifa_flags & IFF_RUNNING) != 0 && !address.host().starts_with("fe80:")) {
        interfaces.push_back({entry->ifa_name, address});
      }
    }
  }
  return interfaces;
}

}  // namespace

Interface loopback_interface() {
  for (const Interface& interface : list_interfaces()) {
    if (interface.address.is_loopback()) return interface;
  }
  fail(ErrorCode::system, "the loopback interface is down");
}

std::vector<Interface> choose_interfaces(const std::vector<std::string>& named,
                                         const std::optional<Address>& toward_rendezvous) {
  const std::vector<Interface> all = list_interfaces();
  std::vector<Interface> chosen;
  const auto choose = [&](auto matches) {
    const auto found = std::find_if(all.begin(), all.end(), matches);
    if (found != all.end()) chosen.push_back(*found);
    return found != all.end();
  };
  for (const std::string& name : named) {
    if (!choose([&](const Interface& i) { return i.name == name; })) {
      std::set<std::string> names;
      for (const Interface& interface : all) names.insert(interface.name);
      refuse("TUTTI_INTERFACE names {}; the interfaces that are up are {}", in_quotes(name),
             fmt::join(names, ", "));
    }
  }
  if (chosen.empty() && toward_rendezvous && !toward_rendezvous->is_loopback()) {
    choose([&](const Interface& i) { return i.address.host() == toward_rendezvous->host(); });
  }
  if (chosen.empty() && !choose([](const Interface& i) { return !i.address.is_loopback(); })) {
    chosen.push_back(loopback_interface());
  }
  return chosen;
}

}  // namespace tutti
