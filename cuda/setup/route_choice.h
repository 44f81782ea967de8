#pragma once

// Which route device buffers take. Pure functions, with no need of CUDA.

#include <array>
#include <span>
#include <string>
#include <vector>

#include "collective/plan.h"
#include "core/settings.h"
#include "cuda/limits.h"
#include "cuda/setup/gpu_links.h"

namespace tutti::cuda {

// What the ranks know of one of them.
struct GpuPeerInfo {
  int host = 0;
  uint64_t process = 0;
  std::array<char, 16> gpu{};        // Its UUID.
  GpuLink link = GpuLink::same_gpu;  // The slowest from its GPU to that of a rank on its host.
  bool has_rdma = false;
  bool has_nccl = false;
  bool has_pinned = true;         // False once the `pinned` route has failed its self-test.
  bool launches_block = false;    // CUDA_LAUNCH_BLOCKING
  bool several_nic_gpus = false;  // Its NICs are nearest to different GPUs.
  bool has_nvlink = false;        // To the GPU of at least one rank.
  bool has_nccl_plugin = false;   // The environment gives NCCL a network of its own.
};

inline bool are_same_gpu_threads(const GpuPeerInfo& a, const GpuPeerInfo& b) {
  return a.process == b.process && a.gpu == b.gpu;
}

struct RouteChoice {
  RouteKind route;
  std::string reason;
  // With `staged` between hosts: the route within each, in the order of Hosts, or `automatic` for
  // a host with one rank. Empty if all data goes through host memory.
  std::vector<RouteKind> intra_node{};
  // What would be faster, if the route may well lose to NCCL.
  std::string advice{};
};

// As in "staged", or "peer and staged".
std::string route_of(const RouteChoice& choice);

// Throws `invalid_argument` if the settings force a route that these ranks cannot take. A part of a
// job may have one rank on each host, and then has no use for a forced route within hosts.
RouteChoice choose_route(std::span<const GpuPeerInfo> ranks, const Settings& settings,
                         bool whole_job = true);

// False if a setting asks for something that NCCL cannot give.
bool allows_nccl(const Settings& settings);

// Whether two ranks send by kernels, rather than by copies.
bool sends_by_kernel(const GpuPeerInfo& a, const GpuPeerInfo& b, size_t ranks_on_host,
                     const Settings& settings);

// Whether on `staged` a kernel does the additions, rather than the host. Not where processes share
// a GPU, since each chunk would wait for a time slice.
bool reduces_on_gpu(const Plan& plan, int hosts, bool time_sliced, const Settings& settings);

// Such processes get time slices on it, so a kernel must not wait for another's.
bool processes_share_a_gpu(std::span<const GpuPeerInfo> ranks);

GpuLink slowest_link(std::span<const GpuPeerInfo> ranks);

// How many ranks are threads of `own`'s process on its GPU, itself included.
int count_same_gpu_threads(std::span<const GpuPeerInfo> ranks, const GpuPeerInfo& own);

// The most ranks that share one GPU.
int max_ranks_per_gpu(std::span<const GpuPeerInfo> ranks);

// How the limit on device memory is divided, in whole pages.
struct Budget {
  static constexpr size_t kPage = 2 * kMiB;

  explicit Budget(size_t limit)
      : p2p(limit / 4 / kPage * kPage),
        pack_buffer(limit > kPage ? kPage : 0),
        route(limit - p2p - pack_buffer) {}

  size_t p2p;          // A page for each peer on this host.
  size_t pack_buffer;  // Packs small buffers of a batch.
  size_t route;
};

}  // namespace tutti::cuda
