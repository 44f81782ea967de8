#pragma once

#include <memory>

#include <tutti/transport.h>

#include "transport/remote_transport.h"
#include "transport/sockets/connection_manager.h"

namespace tutti {

// Loads UCX, which installs signal handlers. Returns why it cannot, or nothing.
std::string ucx_obstacle();

// Takes nothing of UCX's until it is used.
std::unique_ptr<RemoteTransport> make_ucx_transport(Lines lines);

}  // namespace tutti
