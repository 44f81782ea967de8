#pragma once

#include <functional>
#include <string>
#include <vector>

#include "transport/sockets/descriptor.h"

namespace tutti::test {

// Hosts as network namespaces, which reach each other and nothing else. Host h has the interfaces
// eth0, eth1, ..., each on a switch of its own. The constructor moves its process, which must have
// one thread, into a new namespace.
class Network {
 public:
  // With `addressed`, host h has 10.<NIC>.0.<h + 1> on each NIC.
  explicit Network(int hosts, int nics = 1, bool addressed = true);

  // Moves this process, which must have one thread, to the host. It gets its own mounts and name.
  void enter(int host) const;
  // Runs shell commands there.
  void run(int host, const std::string& commands) const;
  // Runs `body(host)` in a process on each.
  void on_each_host(const std::function<void(int)>& body) const;
  // Takes a NIC's cable out of its switch. The NIC keeps its carrier, and all packets are lost.
  void unplug(int host, int nic) const;
  // Puts the cable into the switch with that number.
  void plug(int host, int nic, int switch_number) const;
  // Puts the NICs of a Network that is not `addressed` on one switch and in one subnet. Host h has
  // 10.0.<NIC>.<h + 1>/16, and a link-local address that is ready for use.
  void flatten() const;

 private:
  int nics_;
  Descriptor switches_;
  std::vector<Descriptor> hosts_;
};

// The counters of a NIC of this process's host.
struct NicBytes {
  double received = 0;
  double sent = 0;
};
NicBytes nic_bytes(int nic);

// What the open TCP connections of this process's host have sent from a NIC. The interface's own
// counter would add retransmissions, which a busy machine causes at random.
double bytes_sent(int nic);
// Breaks all the library's connections of this process, as a firewall does that loses its table.
void reset_connections();

void shell(const std::string& commands);

bool has_namespaces();

}  // namespace tutti::test
