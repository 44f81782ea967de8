#pragma once

// Chooses the NICs that UCX sends on, and proves that they work. Builds without UCX too.

#include <string>
#include <vector>

#include "core/settings.h"
#include "transport/sockets/connection_manager.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {

// Opens a rail on each chosen RDMA NIC. Where UCX offers none and TUTTI_TRANSPORT forces it, the
// rails are `tcp_nics`, the interfaces that TCP would take. Otherwise throws, with the reason.
UcxConfig open_rails(const Settings& settings, const std::vector<std::string>& tcp_nics, int ranks);

// Sends a message to the next rank on every rail. An active port does not prove that much: two
// hosts may be on different fabrics.
class RailTrial {
 public:
  RailTrial(ConnectionScope scope, UcxConfig config)
      : scope_(std::move(scope)), config_(std::move(config)) {}

  // Collective, with the same number of `rails` on all ranks. Returns why this rank failed, or an
  // empty string. Keep the object until all ranks have returned, since its neighbours may still
  // need it.
  std::string run(int rails, milliseconds time);

 private:
  ConnectionScope scope_;
  UcxConfig config_;
  std::vector<std::unique_ptr<RemoteTransport>> transports_;  // By rail.
};

}  // namespace tutti
