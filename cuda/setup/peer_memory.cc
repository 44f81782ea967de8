#include "cuda/setup/peer_memory.h"

namespace tutti::cuda {
namespace {

// How another rank gets at a buffer of the user's.
struct Handle {
  std::byte* address;
  int device;
  bool exported;  // Only memory from cudaMalloc can be, and only that is covered by peer access.
  cudaIpcMemHandle_t allocation;
  size_t offset;
};

Handle export_buffer(const Region& region) {
  Handle handle{region.data, region.where.index(), false, {}, 0};
  CUdeviceptr base = 0;
  if (driver().cuMemGetAddressRange(&base, nullptr, address_of(region.data)) != CUDA_SUCCESS)
    return handle;
  handle.offset = address_of(region.data) - base;
  handle.exported = StatusTraits<cudaError_t>::ok(
      cudaIpcGetMemHandle(&handle.allocation, region.data - handle.offset));
  return handle;
}

std::byte* import_buffer(const SetupContext& setup, int rank, const Handle& handle,
                         Region& region) {
  const bool same_process = setup.host_comm.shares_process(rank);
  if (same_process && handle.device == setup.device) return handle.address;
  if (!handle.exported) fail(ErrorCode::cuda, "the buffer of rank {} is not from cudaMalloc", rank);
  if (same_process) {
    if (!enable_peer_access(setup.device, handle.device))
      fail(ErrorCode::cuda, "there is no peer access to GPU {}", handle.device);
    return handle.address;
  }
  void* base = nullptr;
  TUTTI_CHECK(cudaIpcOpenMemHandle(&base, handle.allocation, cudaIpcMemLazyEnablePeerAccess));
  region.resources.emplace_back(base, [device = setup.device](void* mapped) {
    clean_up_on(
        device, [](void* it) { cudaIpcCloseMemHandle(it); }, mapped);
  });
  return static_cast<std::byte*>(base) + handle.offset;
}

}  // namespace

void allocate_region(const SetupContext& setup, bool map_peers, Region& region) {
  // Allocating can wait for the GPU, and so for a kernel whose partner is not launched yet.
  setup.barrier();
  std::shared_ptr<DeviceMemory> own;
  setup.on_all_ranks(
      [&] { own = std::make_shared<DeviceMemory>(region.where.index(), region.bytes); });
  region.data = own->data();
  region.resources = {own};
  if (!map_peers) return;
  for (const auto& memory : setup.share(own)) {
    region.peer_data.push_back(memory->data());
    region.resources.push_back(memory);
  }
}

void register_region(const SetupContext& setup, bool map_peers, Region& region) {
  setup.barrier();
  if (!map_peers) return;
  const std::vector<Handle> handles = setup.gather_all(export_buffer(region));
  const auto error = setup.attempt([&] {
    for (int rank = 0; rank < setup.host_comm.size(); ++rank)
      region.peer_data.push_back(import_buffer(setup, rank, handles[rank], region));
  });
  if (!error) return;
  region.peer_data.clear();
  region.resources.clear();
  if (setup.host_comm.rank() == 0)
    setup.host_comm.log()(LogLevel::info, "registered memory will be used as ordinary memory: {}",
                          message_of(*error));
  setup.barrier();
}

}  // namespace tutti::cuda
