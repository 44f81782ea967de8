// tutti-info: prints a machine's GPUs and NICs, and the routes that tutti would choose there.

#include <algorithm>
#include <cstring>

#include <fmt/format.h>
#include <CLI/CLI.hpp>

#include "core/error.h"
#include "core/reduce.h"
#include "cuda/setup/route_choice.h"
#include "transport/sockets/interfaces.h"
#include "transport/topology/topology.h"
#include "transport/ucx/rdma_nics.h"

#ifdef TUTTI_HAVE_CUDA
#include <tutti/cuda/check.h>
#include <tutti/cuda/device.h>

#include "cuda/nccl/local_nccl.h"
#include "cuda/setup/device_setup.h"
#include "tools/check/check.h"
#endif

namespace tutti {
namespace {

struct Gpu {
  std::string bus_id;
  std::string details{};
  cuda::GpuLink link = cuda::GpuLink::same_gpu;  // The slowest to another GPU.
};

// This host, or another machine as its hwloc export describes it.
struct Machine {
  const Topology& topology;
  bool is_this_host;
  std::vector<Gpu> gpus{};
  bool has_nccl = true;
  std::string why_no_gpus{};

  std::vector<std::string> bus_ids() const {
    std::vector<std::string> ids(gpus.size());
    std::transform(gpus.begin(), gpus.end(), ids.begin(),
                   [](const Gpu& gpu) { return gpu.bus_id; });
    return ids;
  }
};

Machine this_host() try {
  Machine machine{Topology::of_this_host(), true};
#ifdef TUTTI_HAVE_CUDA
  for (int device = 0; device < cuda::device_count(); ++device) {
    cudaDeviceProp properties{};
    TUTTI_CHECK(cudaGetDeviceProperties(&properties, device));
    Gpu gpu{cuda::pci_bus_id(device),
            fmt::format("{}, {} MiB, GPU-{}", properties.name, properties.totalGlobalMem / kMiB,
                        cuda::uuid(device))};
    for (int other = 0; other < cuda::device_count(); ++other) {
      gpu.link = std::max(gpu.link, cuda::find_link(device, other));
    }
    machine.gpus.push_back(gpu);
  }
  machine.has_nccl = cuda::can_load_nccl();
#endif
  return machine;
} catch (const Error& error) {
  return {
      .topology = Topology::of_this_host(), .is_this_host = true, .why_no_gpus = message_of(error)};
}

// An hwloc export does not record peer access over PCIe, so assume it within a CPU socket.
cuda::GpuLink link_in(const Topology& topology, const std::string& id, const std::string& other) {
  if (id == other) return cuda::GpuLink::same_gpu;
  if (topology.are_joined_by_nvlink(id, other)) return cuda::GpuLink::nvlink;
  if (topology.distance(id, other) >= Topology::kBetweenSockets) return cuda::GpuLink::none;
  return cuda::find_pcie_link(topology, id, other);
}

Machine from_export(const Topology& topology) {
  Machine machine{topology, false};
  const std::vector<std::string> ids = topology.gpus();
  for (const std::string& id : ids) {
    Gpu& gpu = machine.gpus.emplace_back(Gpu{id});
    for (const std::string& other : ids)
      gpu.link = std::max(gpu.link, link_in(topology, id, other));
  }
  return machine;
}

void print_closest(const Machine& machine, const std::string& interface) {
  if (!machine.why_no_gpus.empty()) fail(ErrorCode::unsupported, "{}", machine.why_no_gpus);
  const std::vector<Topology::Nic> nics = machine.topology.nics();
  std::vector<std::string> names(nics.size());
  std::transform(nics.begin(), nics.end(), names.begin(),
                 [](const Topology::Nic& nic) { return nic.name; });
  if (std::count(names.begin(), names.end(), interface) == 0) {
    // An interface with no PCI device is valid, and all GPUs are equally near it. On this host,
    // `choose_interfaces` throws if the name does not exist at all.
    if (machine.is_this_host)
      choose_interfaces(list_interfaces(), {interface});
    else if (interface != "lo")
      throw_invalid("there is no NIC {} in this topology; it has {}", in_quotes(interface),
                    names.empty() ? "none" : fmt::to_string(fmt::join(names, ", ")));
  }
  for (const int index :
       closest_gpus(machine.topology, machine.topology.bus_id_of(interface), machine.bus_ids())) {
    fmt::print("{}\n", machine.gpus[index].bus_id);
  }
}

void print_devices(const Machine& machine) {
  if (machine.why_no_gpus.empty())
    fmt::print("GPUs:{}\n", machine.gpus.empty() ? " none" : "");
  else
    fmt::print("GPUs cannot be used: {}\n", machine.why_no_gpus);
  for (size_t i = 0; i < machine.gpus.size(); ++i)
    fmt::print("  {:<3} {}  {}\n", i, machine.gpus[i].bus_id, machine.gpus[i].details);
  const std::vector<Topology::Nic> nics = machine.topology.nics();
  fmt::print("NICs{}\n", nics.empty()           ? ": none on PCI"
                         : machine.gpus.empty() ? ":"
                                                : ", with the PCI distance to each GPU:");
  for (const Topology::Nic& nic : nics) {
    fmt::print("  {:<12} {}  {:<4}", nic.name, nic.bus_id, nic.rdma ? "RDMA" : "");
    for (const Gpu& gpu : machine.gpus) {
      const int distance = machine.topology.distance(nic.bus_id, gpu.bus_id);
      fmt::print(" {:>4}", distance == Topology::kUnknown ? "?" : std::to_string(distance));
    }
    fmt::print("\n");
  }
}

void print_interfaces(const Settings& settings) {
  const Interfaces interfaces = choose_interfaces(list_interfaces(), settings.interfaces);
  fmt::print("Interfaces, in the order that other hosts try them:\n");
  for (size_t i = 0; i < interfaces.all.size(); ++i) {
    std::string addresses;
    for (const Address& address : interfaces.all[i].addresses) addresses += " " + address.host();
    fmt::print("  {:<12} {:<7}{}\n", interfaces.all[i].name,
               i < interfaces.nics ? "in use" : "backup", addresses);
  }
}

void print_routes(const Machine& machine, const Settings& settings) {
  const bool apart = settings.keeps_ranks_apart();
  fmt::print("Routes:\n  {:<38} {}\n", "host buffers, one host",
             apart || settings.route == RouteKind::network ? "network: the settings say so"
                                                           : "memory: the ranks share memory");
  fmt::print("  {:<38} network: there is no shared memory\n", "host buffers, several hosts");
  if (machine.gpus.empty()) return;
  const std::vector<Topology::Nic> nics = machine.topology.nics();
  const bool has_rdma = machine.is_this_host
                            ? has_usable_rdma_nic()
                            : std::any_of(nics.begin(), nics.end(),
                                          [](const Topology::Nic& nic) { return nic.rdma; });
  // Makes up the ranks of a layout, and passes them to the library's own choice of route.
  const auto print = [&](const char* layout, int hosts, size_t gpus, int ranks_per_gpu,
                         bool threads) {
    std::vector<cuda::GpuPeerInfo> peers;
    for (size_t rank = 0; rank < hosts * gpus * ranks_per_gpu; ++rank) {
      const size_t gpu = rank / ranks_per_gpu;
      cuda::GpuPeerInfo peer{static_cast<int>(apart ? rank : gpu / gpus),
                             threads ? 0 : rank,
                             {},
                             gpus == 1 ? cuda::GpuLink::same_gpu : machine.gpus[gpu % gpus].link,
                             has_rdma,
                             machine.has_nccl};
      std::memcpy(peer.gpu.data(), &gpu, sizeof gpu);
      peers.push_back(peer);
    }
    try {
      const cuda::RouteChoice choice = cuda::choose_route(peers, settings);
      fmt::print("  {:<38} {}: {}\n", layout, cuda::route_of(choice), choice.reason);
      if (!choice.advice.empty()) fmt::print("  {:<38} {}\n", "", choice.advice);
    } catch (const Error& error) {
      fmt::print("  {:<38} refused: {}\n", layout, message_of(error));
    }
  };
  if (machine.gpus.size() > 1) print("a process per GPU", 1, machine.gpus.size(), 1, false);
  print("two threads on one GPU", 1, 1, 2, true);
  print("two processes on one GPU", 1, 1, 2, false);
  print("a process per GPU, on two such hosts", 2, machine.gpus.size(), 1, false);
}

int run(int argc, char** argv) {
  CLI::App app(
      "Shows the GPUs and NICs, the distances between them, and the routes that tutti "
      "would take.",
      "tutti-info");
  std::optional<std::string> file;
  std::optional<std::string> interface;
  app.add_option("--topology", file,
                 "Describe another machine, from its hwloc export (lstopo FILE.xml)");
  app.add_option("--closest-to", interface,
                 "Print only the PCI bus IDs of the GPUs nearest to this interface");
  bool checks = false;
  app.add_flag("--check", checks,
               "Try every route and every pair of GPUs, and check the values and the bandwidth")
      ->excludes("--topology", "--closest-to");
  CLI11_PARSE(app, argc, argv);
  if (checks) {
#ifdef TUTTI_HAVE_CUDA
    return check_gpus(64 * kMiB) ? 0 : 1;
#else
    fail(ErrorCode::unsupported, "--check needs a build with CUDA");
#endif
  }

  const std::optional<Topology> loaded =
      file ? std::optional(Topology::from_file(*file)) : std::nullopt;
  const Machine machine = loaded ? from_export(*loaded) : this_host();
  if (interface) {
    print_closest(machine, *interface);
    return 0;
  }
  const Settings settings = read_settings({});
  if (machine.is_this_host) fmt::print("Host reductions: {}\n", available_reducers().front().name);
  print_devices(machine);
  if (machine.is_this_host) print_interfaces(settings);
  print_routes(machine, settings);
  return 0;
}

}  // namespace
}  // namespace tutti

int main(int argc, char** argv) {
  try {
    return tutti::run(argc, argv);
  } catch (const std::exception& error) {
    (void)std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
