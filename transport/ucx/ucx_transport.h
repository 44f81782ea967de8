#pragma once

#include <memory>

#include <tutti/transport.h>

#include "transport/remote_transport.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// Loads UCX, which installs signal handlers. Returns why it cannot, or nothing.
std::string why_no_ucx();

// Takes nothing of UCX's until it is used.
std::unique_ptr<RemoteTransport> make_ucx_transport(ConnectionScope scope);

}  // namespace tutti
