// In place of the other nccl files, in a build without NCCL's header.

#include "cuda/nccl/local_nccl.h"

namespace tutti::cuda {

bool can_load_nccl() { return false; }

std::unique_ptr<DeviceRoute> make_nccl_route(const SetupContext& /*setup*/) {
  fail(ErrorCode::unsupported, "this build of tutti has no NCCL");
}

std::unique_ptr<DeviceRoute> make_nccl_message_route(const SetupContext& setup) {
  return make_nccl_route(setup);
}

std::unique_ptr<LocalNccl> LocalNccl::make(const std::vector<int>& /*devices*/,
                                           const Log& /*log*/) {
  return nullptr;
}

bool LocalNccl::can_reduce(const Reduction& /*reduction*/) { return false; }

}  // namespace tutti::cuda
