#include "cuda/setup/device_setup.h"

#include <algorithm>
#include <bit>

#include "cuda/kernels/local.h"
#include "cuda/nccl/local_nccl.h"
#include "transport/topology/topology.h"
#include "transport/ucx/rdma_nics.h"

namespace tutti::cuda {
namespace {

using Uuid = decltype(GpuPeerInfo::gpu);

// A GPU that this process cannot see may yet be reachable. Setting up the route will tell.
bool may_reach(int device, const Uuid& gpu) {
  for (int other = 0; other < device_count(); ++other) {
    int possible = 1;
    if (other != device && std::bit_cast<Uuid>(uuid_bytes(other)) == gpu)
      TUTTI_CHECK(cudaDeviceCanAccessPeer(&possible, device, other));
    if (possible == 0) return false;
  }
  return true;
}

std::vector<GpuPeerInfo> gather_peer_info(const SetupSteps& steps,
                                          const std::vector<int>& nic_gpus) {
  const HostComm& host_comm = steps.host_comm;
  const int device = nic_gpus[0];
  GpuPeerInfo own = peer_info_of(host_comm, device);
  for (const GpuPeerInfo& info : steps.gather_all(own))
    own.reaches_all &= info.host != own.host || may_reach(device, info.gpu);
  own.has_rdma = !host_comm.on_one_host() && has_usable_rdma_nic();
  own.several_nic_gpus =
      std::count(nic_gpus.begin(), nic_gpus.end(), device) < std::ssize(nic_gpus);
  own.has_nccl = (own.has_rdma || host_comm.settings().route == RouteKind::nccl ||
                  host_comm.tuning_rules().names(RouteKind::nccl)) &&
                 can_load_nccl();
  return steps.gather_all(own);
}

std::unique_ptr<DeviceRoute> make_route(const RouteChoice& choice, const SetupContext& setup) {
  if (!choice.intra_node.empty())
    return make_hierarchical_route(
        setup, choice.intra_node[setup.host_comm.hosts().host_of(setup.host_comm.rank())]);
  switch (choice.route) {
    case RouteKind::peer:
      return make_peer_route(setup);
    case RouteKind::shared_gpu:
      return make_shared_gpu_route(setup);
    case RouteKind::nccl:
      return make_nccl_route(setup);
    default:
      return make_staged_route(setup);
  }
}

std::unique_ptr<DeviceRoute> make_tuned_route(RouteKind kind, const SetupContext& setup) try {
  Settings settings = setup.host_comm.settings();
  settings.route = kind;
  return make_route(choose_route(setup.peer_infos, settings), setup);
} catch (const Error& error) {
  if (setup.host_comm.health()->failed()) throw;
  throw Error(
      ErrorCode::cuda,
      fmt::format("the tuning table names a route that cannot be used: {}", message_of(error)),
      error.ranks());
}

}  // namespace

GpuPeerInfo peer_info_of(const HostComm& host_comm, int device) {
  const Member& member = host_comm.member(host_comm.rank());
  GpuPeerInfo info{member.host, member.process, std::bit_cast<Uuid>(uuid_bytes(device))};
  info.launches_block = variable("CUDA_LAUNCH_BLOCKING").value_or("0") != "0";
  return info;
}

std::vector<int> find_nic_gpus(const HostComm& host_comm, std::vector<int> devices) {
  std::sort(devices.begin(), devices.end());
  devices.erase(std::unique(devices.begin(), devices.end()), devices.end());
  if (devices.size() == 1 || host_comm.size() == 1) return {devices[0]};

  std::vector<std::string> gpus(devices.size());
  std::transform(devices.begin(), devices.end(), gpus.begin(), pci_bus_id);
  std::vector<int> nic_gpus =
      choose_nic_gpus(Topology::of_this_host(), host_comm.nic_bus_ids(), gpus,
                      host_comm.hosts().local_rank_of(host_comm.rank()));
  for (int& nic_gpu : nic_gpus) nic_gpu = devices[nic_gpu];
  return nic_gpus;
}

SetupContext DeviceSetup::setup(HostComm& host_comm, const Call& call, DeviceQueue& queue) const {
  return {{host_comm, call},
          queue,
          primary_device(),
          peer_infos,
          Budget(host_comm.settings().max_scratch_bytes).route};
}

DeviceSetup::DeviceSetup(HostComm& host_comm, const Call& call, DeviceQueue& queue,
                         std::vector<int> nic_gpus)
    : nic_gpus(std::move(nic_gpus)) {
  const DeviceScope scope(primary_device());
  if (host_comm.size() == 1) {
    load_local_kernels();
    return;
  }
  peer_infos = gather_peer_info({host_comm, call}, this->nic_gpus);
  RouteChoice choice = choose_route(peer_infos, host_comm.settings(),
                                    host_comm.size() == std::ssize(host_comm.job()->members()));
  const SetupContext common = setup(host_comm, call, queue);
  common.on_all_ranks([&] {
    load_local_kernels();
    if (const size_t bytes = Budget(host_comm.settings().max_scratch_bytes).pack_buffer)
      pack_buffer.emplace(primary_device(), bytes);
  });
  try {
    route = make_route(choice, common);
  } catch (const Unusable& cause) {
    const RouteKind forced = host_comm.settings().route;
    const std::string reason =
        fmt::format("the {} route cannot be used: {}", route_of(choice), message_of(cause));
    if (is_device_route(forced) || (choice.route == RouteKind::staged && choice.intra_node.empty()))
      throw Error(ErrorCode::cuda, reason, cause.ranks());
    host_comm.log()(LogLevel::warn, "falling back to the staged route; {}", reason);
    choice = {RouteKind::staged, reason};
    route = make_staged_route(common);
  }
  kind = choice.route;
  any_device_ok = kind == RouteKind::staged && choice.intra_node.empty() &&
                  !host_comm.tuning_rules().names(RouteKind::nccl);
  if (host_comm.rank() == 0)
    host_comm.log()(LogLevel::info, "device buffers take the {} route: {}", route_of(choice),
                    choice.reason);
  for (const RouteKind other : {RouteKind::staged, RouteKind::nccl}) {
    if (host_comm.tuning_rules().names(other)) tuned[other] = make_tuned_route(other, common);
  }
  // Setting up can wait for the GPU, so no rank may start a kernel that waits for a rank that is
  // still setting up.
  common.barrier();
}

}  // namespace tutti::cuda
