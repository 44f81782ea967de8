// Stands in for the UCX transport in a build without UCX's headers.

#include "core/error.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {

std::string why_no_ucx() { return "this build has no UCX: rebuild with libucx-dev"; }

std::unique_ptr<RemoteTransport> make_ucx_transport(ConnectionScope /*scope*/) {
  fail(ErrorCode::unsupported, "{}", why_no_ucx());
}

}  // namespace tutti
