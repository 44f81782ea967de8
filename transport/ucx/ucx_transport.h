#pragma once

// The UCX transport between hosts, for RDMA NICs. This header needs none of UCX's.

#include <memory>
#include <string>
#include <vector>

#include "core/settings.h"
#include "transport/remote_transport.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// One NIC, as UCX uses it. Rail r of one host talks to rail r of the others.
struct Rail {
  std::string device{};  // As in UCX_NET_DEVICES. Empty leaves the choice to that variable.
  std::string bus_id{};
  bool has_events = true;  // Without them, a waiting thread polls.
};

struct UcxConfig {
  std::vector<Rail> rails{};
  bool is_rdma = false;  // Then memory must be registered before a NIC can reach it.
  bool copies = false;   // Never to register the program's memory.
  PortRange ports{};     // For UCX's own TCP.
  int ranks = 1;
  bool shares_tcp_nics = false;  // Whether rail r is the NIC number r of TCP connections.
};

// Tries to load UCX. Returns the reason for a failure, or an empty string.
std::string why_no_ucx();

// The devices on which UCX has a transport. With `all`, UCX_NET_DEVICES is ignored.
std::vector<std::string> list_ucx_devices(bool all);

// Opens the rails' devices, or throws.
void start_ucx(const UcxConfig& config);

// Registers the memory on every rail. UCX's cache keeps it registered until it is unmapped.
void register_with_ucx(const UcxConfig& config, const void* data, size_t bytes);

// Both ranks of a pair take the lower one's `rail`, unless it is known to be dead. Workers and
// endpoints are made on first use.
std::unique_ptr<RemoteTransport> make_ucx_transport(ConnectionScope scope, const UcxConfig& config,
                                                    int rail);

}  // namespace tutti
