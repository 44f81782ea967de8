// Creating, querying and destroying communicators; allocating and registering memory.

#include "lifecycle.h"

#include <tutti/cuda/check.h>
#include <tutti/cuda/device.h>

#include <algorithm>
#include <cstring>

#include "group.h"

namespace tutti::nccl {

void create_comm(ncclComm_t* handle, std::optional<int> device, int max_blocks,
                 const std::shared_ptr<Rank>& parent,
                 const std::function<std::optional<Communicator>()>& make) {
  const auto rank = Rank::make(device, max_blocks, handle);
  const auto run = [=] {
    const auto drop_handle = [&] {
      rank->drop_handle();
      *handle = nullptr;
    };
    try {
      std::optional<cuda::DeviceScope> scope;
      if (device) scope.emplace(*device);
      if (device) prepare_premultiply();
      if (auto comm = make()) return rank->connect(std::move(*comm));
    } catch (...) {
      drop_handle();
      throw;
    }
    drop_handle();
  };
  submit({parent ? parent : rank, run});
}

std::string invitation_in(const ncclUniqueId& id) {
  std::string invitation(id.internal, strnlen(id.internal, sizeof id.internal));
  if (!invitation.starts_with("invitation://"))
    throw_invalid("the unique ID is not from libtutti-nccl: every rank needs that library");
  return invitation;
}

namespace {

std::optional<int> current_device_if_any() {
  return cuda::device_count() > 0 ? std::optional(cuda::current_device()) : std::nullopt;
}

void init_rank(ncclComm_t* handle, std::optional<int> device, int size,
               const std::string& invitation, int rank, const ncclConfig_t* config) {
  const int max_blocks = max_blocks_in(config).value_or(0);
  create_comm(handle, device, max_blocks, nullptr, [=] {
    return Communicator::connect(rank, size, invitation, {.max_blocks = max_blocks});
  });
}

// As `create_comm`, for what `make` derives from the parent. Such a communicator has its parent's
// settings, so for another maxCTAs its ranks connect anew.
void create_child(ncclComm_t* handle, const std::shared_ptr<Rank>& parent,
                  const ncclConfig_t* config,
                  const std::function<std::optional<Communicator>()>& make) {
  const int max_blocks = max_blocks_in(config).value_or(parent->max_blocks());
  create_comm(handle, parent->device(), max_blocks, parent, [=]() -> std::optional<Communicator> {
    std::optional<Communicator> child = make();
    std::array differs{max_blocks != parent->max_blocks() ? 1 : 0};
    if (child) child->allreduce(differs);
    if (!child || differs[0] == 0) return child;
    ncclUniqueId id{};
    if (child->rank() == 0) Communicator::invite().copy(id.internal, sizeof id.internal);
    child->broadcast({&id, sizeof id, DataType::u8}, 0);
    return Communicator::connect(child->rank(), child->size(), invitation_in(id),
                                 {.max_blocks = max_blocks});
  });
}

// A communicator of all ranks but `excluded`, which is sorted.
Communicator exclude_ranks(Rank& parent, const std::vector<int>& excluded) {
  Communicator& from = parent.working_comm();
  const std::vector<int> old = from.parent_ranks();
  const bool has_shrunk = &from != &parent.comm();
  std::vector<int> kept;
  for (int rank = 0; rank < from.size(); ++rank) {
    if (!std::binary_search(excluded.begin(), excluded.end(), has_shrunk ? old[rank] : rank))
      kept.push_back(rank);
  }
  if (kept.size() + excluded.size() != static_cast<size_t>(parent.comm().size()))
    throw Error(ErrorCode::peer_lost, "a rank that is not excluded is gone");
  return from.subgroup(kept);
}

}  // namespace
}  // namespace tutti::nccl

using namespace tutti;
using namespace tutti::nccl;

extern "C" {

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return guarded([&] {
    required(id, "uniqueId") = {};
    Communicator::invite().copy(id->internal, sizeof id->internal);
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return guarded(
      [&] { init_rank(handle, current_device_if_any(), size, invitation_in(id), rank, config); });
}

ncclResult_t ncclCommInitRank(ncclComm_t* handle, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(handle, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* handle, int size, int rank, int count,
                                      ncclUniqueId* ids, ncclConfig_t* config) {
  if (count < 1 || ids == nullptr) return guarded([] { throw_invalid("commIds is empty"); });
  return ncclCommInitRankConfig(handle, size, ids[0], rank, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t* handles, int size, const int* devices) {
  ncclGroupStart();
  const ncclResult_t result = guarded([&] {
    if (size < 1 || size > 1024)
      throw_invalid("ndev is " + std::to_string(size) + "; give 1 to 1024");
    const bool has_gpu = cuda::device_count() > 0;
    const auto device = [&](int rank) { return devices != nullptr ? devices[rank] : rank; };
    // Throws if a device does not exist, before any rank starts to wait for that device's rank.
    for (int rank = 0; has_gpu && rank < size; ++rank) cuda::uuid(device(rank));
    const std::string invitation = Communicator::invite({.interface = "lo"});
    for (int rank = 0; rank < size; ++rank) {
      init_rank(&required(handles, "comm") + rank,
                has_gpu ? std::optional(device(rank)) : std::nullopt, size, invitation, rank,
                nullptr);
    }
  });
  const ncclResult_t end = ncclGroupEnd();
  return result != ncclSuccess ? result : end;
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config) {
  return guarded([&] {
    const auto parent = Rank::find(handle);
    create_child(child, parent, config, [=] {
      std::optional<Communicator> comm = parent->complete_comm().split(color, key);
      if (color == NCCL_SPLIT_NOCOLOR) comm.reset();
      return comm;
    });
  });
}

ncclResult_t ncclCommShrink(ncclComm_t handle, int* list, int count, ncclComm_t* child,
                            ncclConfig_t* config, int flags) {
  return guarded([&] {
    const auto parent = Rank::find(handle);
    Communicator& comm = parent->comm();
    if (count < 1 || count >= comm.size())
      throw_invalid("excludeRanksCount is " + std::to_string(count));
    std::vector<int> excluded(&required(list, "excludeRanksList"), list + count);
    std::sort(excluded.begin(), excluded.end());
    if (excluded[0] < 0 || excluded.back() >= comm.size() ||
        std::adjacent_find(excluded.begin(), excluded.end()) != excluded.end())
      throw_invalid("excludeRanksList has a rank twice, or one out of range");
    if ((flags & NCCL_SHRINK_ABORT) != 0) parent->revoke();
    create_child(child, parent, config, [=] { return exclude_ranks(*parent, excluded); });
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    rank->finalize();
    if (!rank->is_revoked()) rank->comm().check();
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return handle == nullptr ? ncclSuccess : guarded([&] { Rank::remove(handle); });
}

// Programs also use ncclCommAbort as a quick ncclCommDestroy. So a rank whose calls finish soon
// leaves without failing the communicator, and slower ranks can finish their last call.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return handle == nullptr ? ncclSuccess : guarded([&] {
    const auto rank = Rank::remove(handle);
    try {
      if (rank.use_count() > 1)  // Another thread is in a call, or a group holds one.
        rank->abort();
      else
        rank->finalize_or_abort();
    } catch (const Error&) {
      // The communicator has never connected.
    }
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t handle, int /*flags*/) {
  return guarded([&] { Rank::find(handle)->revoke(); });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* error) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    required(error, "asyncError") =
        rank->is_revoked() ? ncclSuccess : guarded([&] { rank->comm().check(); });
  });
}

ncclResult_t ncclCommCount(ncclComm_t handle, int* count) {
  return guarded([&] { required(count, "count") = Rank::find(handle)->comm().size(); });
}

ncclResult_t ncclCommUserRank(ncclComm_t handle, int* rank) {
  return guarded([&] { required(rank, "rank") = Rank::find(handle)->comm().rank(); });
}

ncclResult_t ncclCommCuDevice(ncclComm_t handle, int* device) {
  return guarded([&] { required(device, "device") = Rank::find(handle)->device().value_or(-1); });
}

// Uses cudaMalloc, because other processes can map that memory.
ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  return guarded([&] { TUTTI_CHECK(cudaMalloc(&required(data, "ptr"), bytes)); });
}

ncclResult_t ncclMemFree(void* data) {
  return guarded([&] { TUTTI_CHECK(cudaFree(data)); });
}

// Does nothing: this call is a hint local to one rank, whereas tutti's registration is collective.
// Unregistered memory works in every call.
ncclResult_t ncclCommRegister(ncclComm_t handle, void* data, size_t /*bytes*/,
                              void** registration) {
  return guarded([&] {
    Rank::find(handle);
    required(registration, "handle") = data;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t handle, void* /*registration*/) {
  return guarded([&] { Rank::find(handle); });
}

ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void* data, size_t bytes,
                                    ncclWindow_t* window, int /*flags*/) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    required(window, "win") = nullptr;
    submit({rank, [=] {
              *window = rank->add(rank->comm().register_memory({data, bytes, DataType::u8}));
            }});
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t handle, ncclWindow_t window) {
  return guarded([&] {
    if (window != nullptr) Rank::find(handle)->remove(window);
  });
}

}  // extern "C"
