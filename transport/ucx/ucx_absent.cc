// Stands in for the UCX transport in a build without UCX's headers.

#include "core/error.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {
namespace {

[[noreturn]] void fail_without_ucx() { fail(ErrorCode::unsupported, "{}", why_no_ucx()); }

}  // namespace

std::string why_no_ucx() { return "this build has no UCX: rebuild with libucx-dev"; }

std::vector<std::string> list_ucx_devices(bool /*all*/) { fail_without_ucx(); }

void start_ucx(const UcxConfig& /*config*/) { fail_without_ucx(); }

void register_with_ucx(const UcxConfig& /*config*/, const void* /*data*/, size_t /*bytes*/) {}

std::unique_ptr<RemoteTransport> make_ucx_transport(
    ConnectionScope /*scope*/,  // NOLINT(performance-unnecessary-value-param)
    const UcxConfig& /*config*/, int /*rail*/) {
  fail_without_ucx();
}

}  // namespace tutti
