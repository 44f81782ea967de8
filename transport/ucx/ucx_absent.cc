// Stands in for the UCX transport in a build without UCX's headers.

#include "core/error.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {

std::string ucx_obstacle() { return "this build has no UCX: rebuild with libucx-dev"; }

std::unique_ptr<RemoteTransport> make_ucx_transport(Lines /*lines*/) {
  fail(ErrorCode::unsupported, "{}", ucx_obstacle());
}

}  // namespace tutti
