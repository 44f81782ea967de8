#pragma once

// What carries bytes between hosts. A pure function of what the ranks have.

#include <span>
#include <string>

#include "core/settings.h"

namespace tutti {

// What one rank brings.
struct NetCapabilities {
  bool has_rdma = false;
  int cores = 1;  // Its share of its machine's.
  int nics = 1;
  std::string why_no_ucx{};  // Why it cannot load UCX. Empty too if it has not tried.

  template <class Archive>
  void fields(Archive& archive) {
    archive(has_rdma, cores, nics, why_no_ucx);
  }
};

struct NetConfig {
  bool ucx = false;
  int stripes = 1;  // How many connections, each with a thread, share a large transfer.
  // The same for device buffers, whose caller goes on beside the transfer and needs a core too.
  int device_stripes = 1;
  std::string warning{};
};

// Whether to try loading UCX, which has side effects.
bool wants_ucx(const Settings& settings, bool all_have_rdma);

// Throws `unsupported` if UCX is forced and some rank lacks it.
NetConfig choose_net_config(const Settings& settings, std::span<const NetCapabilities> ranks);

}  // namespace tutti
