#include "transport/rendezvous/descriptor_allowance.h"

#include <algorithm>
#include <filesystem>
#include <mutex>

namespace tutti {
namespace {

// For the communicator's own descriptors, which it opens before the rendezvous closes.
constexpr rlim_t kSpareDescriptors = 128;

std::mutex allowance_mutex;  // Several threads may each host a rendezvous.

}  // namespace

DescriptorAllowance::DescriptorAllowance(int sockets) {
  const std::lock_guard lock(allowance_mutex);
  std::error_code no_proc;
  const auto in_use = std::distance(std::filesystem::directory_iterator("/proc/self/fd", no_proc),
                                    std::filesystem::directory_iterator());
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  const rlim_t wanted = std::min(in_use + sockets + kSpareDescriptors, limit.rlim_max);
  const rlimit raised{wanted, limit.rlim_max};
  if (wanted > limit.rlim_cur && setrlimit(RLIMIT_NOFILE, &raised) == 0)
    added_ = wanted - limit.rlim_cur;
}

DescriptorAllowance::~DescriptorAllowance() {
  if (added_ == 0) return;
  const std::lock_guard lock(allowance_mutex);
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur <= added_) return;  // The program has lowered it meanwhile.
  limit.rlim_cur -= added_;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace tutti
