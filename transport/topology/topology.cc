#include "transport/topology/topology.h"

#include <hwloc.h>

#include <algorithm>
#include <array>

#include "core/error.h"

namespace tutti {
namespace {

constexpr unsigned kNvidia = 0x10de;
constexpr unsigned kDisplayClass = 0x03;

std::string bus_id(const hwloc_obj* device) {
  const auto& pci = device->attr->pcidev;
  return fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain, pci.bus, pci.dev, pci.func);
}

// The device, the bridges above it, and last their first non-I/O ancestor, such as a CPU socket.
std::vector<hwloc_obj*> path_up(hwloc_obj* object) {
  std::vector<hwloc_obj*> path{object};
  while (hwloc_obj_type_is_io(path.back()->type) != 0) path.push_back(path.back()->parent);
  return path;
}

hwloc_topology* new_tree() {
  hwloc_topology* tree = nullptr;
  checked(hwloc_topology_init(&tree), "start hwloc");
  return tree;
}

}  // namespace

Topology::Topology() : tree_(new_tree(), hwloc_topology_destroy) {
  hwloc_topology_set_io_types_filter(tree_.get(), HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
}

bool Topology::load() { return hwloc_topology_load(tree_.get()) == 0; }

const Topology& Topology::of_this_host() {
  // Never destroyed: an exit handler may need it.
  static const Topology& host = *new Topology([] {
    Topology topology;
    // These would start GPU runtimes, open displays, or move this thread from core to core.
    for (const char* component : {"cuda", "nvml", "opencl", "gl", "rsmi", "levelzero", "x86"}) {
      hwloc_topology_set_components(topology.tree_.get(), HWLOC_TOPOLOGY_COMPONENTS_FLAG_BLACKLIST,
                                    component);
    }
    if (!topology.load()) fail_errno("read this machine's topology");
    return topology;
  }());
  return host;
}

Topology Topology::from_file(const std::string& path) {
  Topology topology;
  if (hwloc_topology_set_xml(topology.tree_.get(), path.c_str()) != 0 || !topology.load()) {
    throw_invalid(
        "cannot read {} as a topology with hwloc {}; `lstopo machine.xml` writes one, and from "
        "hwloc 3 on needs `--export-xml-flags v2`",
        in_quotes(path), HWLOC_VERSION);
  }
  return topology;
}

std::vector<std::string> Topology::gpus() const {
  std::vector<std::string> result;
  for (hwloc_obj* device = nullptr;
       (device = hwloc_get_next_pcidev(tree_.get(), device)) != nullptr;) {
    const auto& pci = device->attr->pcidev;
    if (pci.vendor_id == kNvidia && pci.class_id >> 8 == kDisplayClass)
      result.push_back(bus_id(device));
  }
  std::sort(result.begin(), result.end());
  return result;
}

std::vector<Topology::Nic> Topology::nics() const {
  std::vector<Nic> result;
  for (hwloc_obj* device = nullptr;
       (device = hwloc_get_next_osdev(tree_.get(), device)) != nullptr;) {
    const auto type = device->attr->osdev.type;
    const bool rdma = type == HWLOC_OBJ_OSDEV_OPENFABRICS;
    if ((rdma || type == HWLOC_OBJ_OSDEV_NETWORK) && device->parent->type == HWLOC_OBJ_PCI_DEVICE &&
        device->name != nullptr) {
      result.push_back({device->name, bus_id(device->parent), rdma});
    }
  }
  return result;
}

std::string Topology::bus_id_of(const std::string& interface) const {
  for (const Nic& nic : nics()) {
    if (nic.name == interface) return nic.bus_id;
  }
  return {};
}

hwloc_obj* Topology::find(const std::string& bus_id) const {
  return hwloc_get_pcidev_by_busidstring(tree_.get(), bus_id.c_str());
}

int Topology::distance(const std::string& a, const std::string& b) const {
  if (find(a) == nullptr || find(b) == nullptr) return kUnknown;
  std::vector<hwloc_obj*> from = path_up(find(a));
  std::vector<hwloc_obj*> to = path_up(find(b));
  int socket_penalty = 0;
  if (from.back() != to.back()) {
    const auto socket = [&](hwloc_obj* object) {
      return object->type == HWLOC_OBJ_PACKAGE
                 ? object
                 : hwloc_get_ancestor_obj_by_type(tree_.get(), HWLOC_OBJ_PACKAGE, object);
    };
    socket_penalty = socket(from.back()) == socket(to.back()) ? 0 : kBetweenSockets;
  }
  while (!from.empty() && !to.empty() && from.back() == to.back()) {
    from.pop_back();
    to.pop_back();
  }
  return socket_penalty + static_cast<int>(from.size() + to.size());
}

bool Topology::share_a_switch(const std::string& a, const std::string& b) const {
  if (find(a) == nullptr || find(b) == nullptr) return false;
  const std::vector<hwloc_obj*> above_b = path_up(find(b));
  for (const hwloc_obj* object : path_up(find(a))) {
    if (std::count(above_b.begin(), above_b.end(), object) > 0)
      return object->type == HWLOC_OBJ_BRIDGE &&
             object->attr->bridge.upstream_type == HWLOC_OBJ_BRIDGE_PCI;
  }
  return false;
}

// The matrix has a row for each GPU, and for each port of an NVSwitch or of a CPU.
bool Topology::are_joined_by_nvlink(const std::string& a, const std::string& b) const {
  unsigned count = 1;
  hwloc_distances_s* matrix = nullptr;
  if (hwloc_distances_get_by_name(tree_.get(), "NVLinkBandwidth", &count, &matrix, 0) != 0 ||
      count == 0)
    return false;
  const auto is_on = [&](unsigned row, const std::string& id) {
    const hwloc_obj* object = matrix->objs[row];
    return object != nullptr && (object == find(id) || object->parent == find(id));
  };
  const auto is_switch = [&](unsigned row) {
    const hwloc_obj* object = matrix->objs[row];
    return object != nullptr && object->subtype != nullptr &&
           std::string_view(object->subtype) == "NVSwitch";
  };
  bool is_direct = false;
  std::array<bool, 2> reaches_switch{};
  for (unsigned from = 0; from < matrix->nbobjs; ++from) {
    for (unsigned to = 0; to < matrix->nbobjs; ++to) {
      if (matrix->values[from * matrix->nbobjs + to] == 0) continue;
      is_direct |= is_on(from, a) && is_on(to, b);
      reaches_switch[0] |= is_on(from, a) && is_switch(to);
      reaches_switch[1] |= is_on(from, b) && is_switch(to);
    }
  }
  hwloc_distances_release(tree_.get(), matrix);
  return is_direct || (reaches_switch[0] && reaches_switch[1]);
}

void Topology::place_near(const std::string& bus_id, void* memory, size_t bytes) const {
  if (hwloc_obj* device = find(bus_id)) {
    // Without HWLOC_MEMBIND_STRICT this is a preference, so a full node is no error. Nor is a
    // refusal: containers often forbid it.
    hwloc_set_area_membind(tree_.get(), memory, bytes, path_up(device).back()->nodeset,
                           HWLOC_MEMBIND_BIND, HWLOC_MEMBIND_BYNODESET);
  }
}

std::vector<int> closest_gpus(const Topology& topology, const std::string& nic,
                              const std::vector<std::string>& gpus) {
  std::vector<int> closest;
  int min_distance = Topology::kUnknown;
  for (int gpu = 0; gpu < std::ssize(gpus); ++gpu) {
    const int distance = topology.distance(nic, gpus[gpu]);
    if (distance < min_distance) closest.clear();
    min_distance = std::min(min_distance, distance);
    if (distance == min_distance) closest.push_back(gpu);
  }
  return closest;
}

std::vector<int> choose_nic_gpus(const Topology& topology, const std::vector<std::string>& nics,
                                 const std::vector<std::string>& gpus, int local_rank) {
  std::vector<int> nic_gpus;
  for (const std::string& nic : nics) {
    std::vector<int> closest = closest_gpus(topology, nic, gpus);
    std::rotate(closest.begin(), closest.begin() + local_rank % std::ssize(closest), closest.end());
    const auto uses = [&](int gpu) { return std::count(nic_gpus.begin(), nic_gpus.end(), gpu); };
    nic_gpus.push_back(*std::min_element(closest.begin(), closest.end(),
                                         [&](int a, int b) { return uses(a) < uses(b); }));
  }
  return nic_gpus;
}

}  // namespace tutti
