#pragma once

// Chooses what carries bytes between hosts: UCX, or TCP and over how many connections. The choice
// is a pure function of the ranks' capabilities, so all ranks make the same one.

#include <span>
#include <string>

#include "core/settings.h"

namespace tutti {

// What one rank can use. Ranks exchange these at the rendezvous.
struct NetCapabilities {
  bool has_rdma = false;  // The kernel lists a device, which may yet turn out to be unusable.
  int cores = 1;          // The rank's fraction of its machine's cores.
  int nics = 1;
  std::string why_no_ucx{};  // Why UCX cannot be used. Empty if it can, or was not tried.
  int rails = 1;             // UCX's NICs.
  bool ucx_is_rdma = false;  // These two are as in UcxConfig.
  bool ucx_copies = false;

  template <class Archive>
  void fields(Archive& archive) {
    archive(has_rdma, cores, nics, why_no_ucx, rails, ucx_is_rdma, ucx_copies);
  }
};

struct NetConfig {
  bool ucx = false;
  int stripes = 1;  // How many connections, each with a thread, carry a large transfer.
  // The same for device buffers. Their caller keeps running during the transfer, and needs a core.
  int device_stripes = 1;
  std::string warning{};  // Set if RDMA NICs go unused, or are slowed by copies.
  int trial_rails = 0;    // How many of UCX's rails must pass a trial before the choice stands.
};

// Whether to try loading UCX. Loading starts a thread, so it is done only if UCX may be chosen.
bool wants_ucx(const Settings& settings, bool all_have_rdma);

// Throws `unsupported` if UCX is forced and some rank cannot use it.
NetConfig choose_net_config(const Settings& settings, std::span<const NetCapabilities> ranks);

}  // namespace tutti
