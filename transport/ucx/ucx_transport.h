#pragma once

// The UCX transport between hosts, for RDMA NICs.

#include <memory>

#include <tutti/transport.h>

#include "transport/remote_transport.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// Tries to load UCX. Returns the reason for a failure, or an empty string.
std::string why_no_ucx();

// The transport creates its UCX worker and endpoints on first use.
std::unique_ptr<RemoteTransport> make_ucx_transport(ConnectionScope scope);

}  // namespace tutti
