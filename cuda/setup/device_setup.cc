#include "cuda/setup/device_setup.h"

#include <algorithm>
#include <bit>

#include "core/test_hooks.h"
#include "cuda/kernels/local.h"
#include "cuda/kernels/norm.h"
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

// Loading NCCL takes a while, so the ranks claim to have it until `probe_nccl`.
std::vector<GpuPeerInfo> gather_peer_info(const SetupSteps& steps,
                                          const std::vector<int>& nic_gpus) {
  const HostComm& host_comm = steps.host_comm;
  const int device = nic_gpus[0];
  GpuPeerInfo own = peer_info_of(host_comm, device);
  const std::vector<GpuPeerInfo> infos = steps.gather_all(own);
  const std::vector<std::string> bus_ids = steps.gather_strings(pci_bus_id(device));
  for (const int rank : host_comm.hosts().local_ranks(host_comm.rank())) {
    const GpuLink link = find_link(device, bus_ids[rank], infos[rank].gpu);
    own.link = std::max(own.link, link);
    own.has_nvlink |= link == GpuLink::nvlink;
  }
  own.has_nccl_plugin = variable("NCCL_NET_PLUGIN").value_or("none") != "none" ||
                        variable("NCCL_NET").value_or("Socket") != "Socket";
  own.has_rdma = !host_comm.on_one_host() && has_usable_rdma_nic();
  own.several_nic_gpus =
      std::count(nic_gpus.begin(), nic_gpus.end(), device) < std::ssize(nic_gpus);
  own.has_nccl = true;
  return steps.gather_all(own);
}

void probe_nccl(const SetupSteps& steps, std::vector<GpuPeerInfo>& infos) {
  const std::vector<uint8_t> loaded = steps.gather_all<uint8_t>(can_load_nccl() ? 1 : 0);
  for (size_t rank = 0; rank < infos.size(); ++rank) infos[rank].has_nccl &= loaded[rank] != 0;
}

RouteChoice choose_with_probe(const SetupSteps& steps, std::vector<GpuPeerInfo>& infos) {
  const HostComm& host_comm = steps.host_comm;
  const bool whole_job = host_comm.size() == std::ssize(host_comm.job()->members());
  RouteChoice choice = choose_route(infos, host_comm.settings(), whole_job);
  if (choice.route != RouteKind::nccl && !host_comm.tuning_rules().names(RouteKind::nccl))
    return choice;
  probe_nccl(steps, infos);
  return choose_route(infos, host_comm.settings(), whole_job);
}

// A job has many communicators, and one warning is enough.
void log_choice(const HostComm& host_comm, const RouteChoice& choice) {
  static std::atomic<bool> has_warned{false};
  if (host_comm.rank() != 0) return;
  const bool warns = !choice.advice.empty() && !has_warned.exchange(true);
  host_comm.log()(warns ? LogLevel::warn : LogLevel::info, "device buffers take the {} route: {}{}",
                  route_of(choice), choice.reason, warns ? "; " + choice.advice : "");
}

std::unique_ptr<DeviceRoute> make_route(const RouteChoice& choice, const SetupContext& setup) {
  if (!choice.intra_node.empty())
    return make_hierarchical_route(
        setup, choice.intra_node[setup.host_comm.hosts().host_of(setup.host_comm.rank())]);
  switch (choice.route) {
    case RouteKind::peer:
      return make_peer_route(setup);
    case RouteKind::pinned:
      return make_pinned_route(setup);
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

// Collective. The least of a few times for an allreduce of `buffer`, on the slowest rank.
Clock::duration time_allreduce(DeviceRoute& route, const SetupContext& setup,
                               DeviceBuffer<std::byte>& buffer) {
  const Plan plan{{.unit = 4, .ranks = setup.host_comm.size(), .bytes = buffer.size()},
                  buffer.data(),
                  buffer.data(),
                  {DataType::u32}};
  Call call = setup.call;  // The program's, which may be of any kind.
  call.collective = Collective::allreduce;
  const Stream& stream = setup.queue.own_stream(setup.device);
  setup.barrier();  // No kernel may wait for a thread that is still unpinning memory.
  Clock::duration least = Clock::duration::max();
  for (int run = 0; run < 5; ++run) {
    const Deadline start = Clock::now();
    route.enqueue(call, plan, {stream.get(), &setup.queue.status(), 0});
    stream.synchronize();
    least = std::min(least, Clock::now() - start);
  }
  const std::vector<Clock::duration> all = setup.gather_all(least);
  return *std::max_element(all.begin(), all.end());
}

}  // namespace

GpuLink find_link(int device, const std::string& bus_id, const Uuid& gpu) {
  if (std::bit_cast<Uuid>(uuid_bytes(device)) == gpu) return GpuLink::same_gpu;
  if (!may_reach(device, gpu)) return GpuLink::none;
  const std::string own = pci_bus_id(device);
  return are_joined_by_nvlink(own, bus_id) ? GpuLink::nvlink
                                           : find_pcie_link(Topology::of_this_host(), own, bus_id);
}

GpuLink find_link(int device, int other) {
  return find_link(device, pci_bus_id(other), std::bit_cast<Uuid>(uuid_bytes(other)));
}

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
    load_local_norm_kernel();
    peer_infos = {peer_info_of(host_comm, primary_device())};
    relay = std::make_unique<DynamicRelay>(setup(host_comm, call, queue));
    return;
  }
  peer_infos = gather_peer_info({host_comm, call}, this->nic_gpus);
  const SetupContext common = setup(host_comm, call, queue);
  RouteChoice choice = choose_with_probe(common, peer_infos);
  common.on_all_ranks([&] {
    load_local_kernels();
    load_local_norm_kernel();
    if (const size_t bytes = Budget(host_comm.settings().max_scratch_bytes).pack_buffer)
      pack_buffer.emplace(bytes, primary_device());
  });
  while (!route) {
    try {
      route = make_route(choice, common);
    } catch (const Unusable& cause) {
      choice = fall_back(common, choice, cause);
    }
  }
  if (choice.route == RouteKind::peer && slowest_link(peer_infos) == GpuLink::through_cpu &&
      host_comm.settings().route == RouteKind::automatic && pack_buffer)
    race_against_pinned(common, choice);
  kind = choice.route;
  if (!route->has_model_kernels()) relay = std::make_unique<DynamicRelay>(common);
  any_device_ok = kind == RouteKind::staged && choice.intra_node.empty() &&
                  !host_comm.tuning_rules().names(RouteKind::nccl) &&
                  !host_comm.tuning_rules().names(RouteKind::pinned);
  log_choice(host_comm, choice);
  for (const RouteKind other : {RouteKind::staged, RouteKind::nccl, RouteKind::pinned}) {
    if (host_comm.tuning_rules().names(other)) tuned[other] = make_tuned_route(other, common);
  }
}

// Many CPUs pass traffic between GPUs far more slowly than traffic to their own memory. Both routes
// give the same bits, so the winner may differ from run to run.
void DeviceSetup::race_against_pinned(const SetupContext& setup, RouteChoice& choice) try {
  std::unique_ptr<DeviceRoute> pinned = make_pinned_route(setup);
  const auto by_peer = test_hooks.peer_slowdown * time_allreduce(*route, setup, *pack_buffer);
  const auto by_pinned = time_allreduce(*pinned, setup, *pack_buffer);
  choice.reason += fmt::format("; a trial took {} us with peer access, and {} through host memory",
                               by_peer / 1us, by_pinned / 1us);
  if (by_pinned >= by_peer) return;
  choice.route = RouteKind::pinned;
  is_slow_through_cpu = true;
  route = std::move(pinned);
} catch (const Unusable&) {  // NOLINT(bugprone-empty-catch): `peer` stays.
}

void DeviceSetup::close_routes(bool has_graphs) const {
  if (route) route->close(has_graphs);
  if (message_route) message_route->close(has_graphs);
  for (const auto& entry : tuned) entry.second->close(has_graphs);
}

// Chooses again, as if the ranks lacked what the failed route needs.
RouteChoice DeviceSetup::fall_back(const SetupContext& setup, const RouteChoice& failed,
                                   const Unusable& cause) {
  const std::string reason =
      fmt::format("the {} route cannot be used: {}", route_of(failed), message_of(cause));
  if (is_device_route(setup.host_comm.settings().route) ||
      (failed.route == RouteKind::staged && failed.intra_node.empty()))
    throw Error(ErrorCode::cuda, reason, cause.ranks());
  const bool lacked_peer_access =
      std::all_of(peer_infos.begin(), peer_infos.end(),
                  [](const GpuPeerInfo& info) { return info.link == GpuLink::none; });
  for (GpuPeerInfo& info : peer_infos) {
    if (failed.route == RouteKind::nccl)
      info.has_nccl = false;
    else if (failed.route == RouteKind::pinned || lacked_peer_access)
      info.has_pinned = false;
    else
      info.link = GpuLink::none;
  }
  RouteChoice choice = choose_with_probe(setup, peer_infos);
  if (failed.route == RouteKind::nccl) choice.advice.clear();
  choice.reason = reason;
  setup.host_comm.log()(LogLevel::warn, "falling back to the {} route; {}", route_of(choice),
                        reason);
  return choice;
}

}  // namespace tutti::cuda
