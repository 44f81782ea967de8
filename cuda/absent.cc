// In place of this folder, in a build without CUDA.

#include "core/error.h"
#include "cuda/engine.h"
#include "cuda/runtime/locate.h"
#include "cuda/runtime/nvtx.h"

namespace tutti::cuda {

Location locate(const void* /*pointer*/, StreamView /*stream*/) { return Location::host(); }

Location Locator::ask(const void* /*pointer*/, bool /*with_extent*/) {
  known_ = {0, SIZE_MAX};
  return Location::host();
}

void push_range(const char* /*name*/) {}
void pop_range() {}

std::unique_ptr<Engine> Engine::make(HostComm& /*host_comm*/, P2pEngine& /*host_p2p*/) {
  fail(ErrorCode::unsupported, "this build of tutti has no CUDA");
}

}  // namespace tutti::cuda
