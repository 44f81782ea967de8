// What NCCL added after 2.28, and tutti can do. The build may have any nccl.h from 2.28 on, so
// these functions have names of their own in C++, and get NCCL's as symbols.

#include <algorithm>
#include <cstring>

#include "group.h"
#include "lifecycle.h"

namespace tutti::nccl {

// Such a struct begins with its own size, and later versions only add to its end.
struct Versioned {
  size_t size;
  unsigned magic;
  unsigned version;
};

// The start of ncclCommProperties_t. All that follows says what the device-side API supports.
struct Properties : Versioned {
  int rank;
  int ranks;
  int device;
  int nvml_device;
};

// ncclCollConfig_t.
struct CallConfig : Versioned {
  const void* extensions;
  std::array<int, 4> block_hints;
  const char* algorithm;
  std::array<int, 2> policy_hints;
  uint64_t profiler_tag;
  cudaEvent_t launched;
};

namespace {

constexpr int kSuspendMemory = 1;

// All else in a call's config is a hint.
template <class Call>
ncclResult_t configured(const CallConfig* config, Call call) {
  if (config != nullptr && config->size >= sizeof(CallConfig) && config->launched != nullptr)
    return static_cast<ncclResult_t>(report_unsupported("launchCompletionEvent"));
  return call();
}

// The ID of the lowest rank that has one.
std::string find_invitation(Communicator& comm, const ncclUniqueId& own) {
  std::vector<ncclUniqueId> all(comm.size());
  comm.allgather({&own, sizeof own, DataType::u8},
                 {all.data(), all.size() * sizeof own, DataType::u8});
  const auto found = std::find_if(all.begin(), all.end(),
                                  [](const ncclUniqueId& id) { return id.internal[0] != 0; });
  if (found == all.end()) throw_invalid("uniqueId is null on every rank");
  return invitation_in(*found);
}

}  // namespace

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EXPORT_AS(symbol, function, ...)                     \
  TUTTI_API ncclResult_t function(__VA_ARGS__) asm(#symbol); \
  ncclResult_t function(__VA_ARGS__)
// NOLINTEND(bugprone-macro-parentheses)

EXPORT_AS(ncclCommQueryProperties, query_properties, ncclComm_t handle, Properties* properties) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    const Versioned head = required(properties, "props");
    if (head.size < sizeof(Properties))
      throw_invalid("props is not set up with NCCL_COMM_PROPERTIES_INITIALIZER");
    std::memset(static_cast<void*>(properties), 0, head.size);
    *properties = {head, rank->comm().rank(), rank->comm().size(), rank->device().value_or(-1), -1};
  });
}

EXPORT_AS(ncclCommGetUniqueId, get_id_to_grow, ncclComm_t handle, ncclUniqueId* id) {
  const ncclResult_t found = guarded([&] { Rank::find(handle); });
  return found == ncclSuccess ? ncclGetUniqueId(id) : found;
}

EXPORT_AS(ncclCommGrow, grow, ncclComm_t handle, int size, const ncclUniqueId* id, int rank,
          ncclComm_t* grown, ncclConfig_t* config) {
  if (handle == nullptr && id != nullptr)
    return ncclCommInitRankConfig(grown, size, *id, rank, config);
  return guarded([&] {
    const auto parent = Rank::find(handle);
    if (size <= parent->comm().size())
      throw_invalid("nRanks is " + std::to_string(size) + ", which is no more than comm has");
    const int max_blocks = max_blocks_in(config).value_or(parent->max_blocks());
    create_comm(grown, parent->device(), max_blocks, parent,
                [=, own = id != nullptr ? *id : ncclUniqueId{}] {
                  Communicator& comm = parent->complete_comm();
                  return Communicator::connect(comm.rank(), size, find_invitation(comm, own),
                                               {.max_blocks = max_blocks});
                });
  });
}

EXPORT_AS(ncclCommSuspend, suspend, ncclComm_t handle, int flags) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    if ((flags & kSuspendMemory) != 0) submit({rank, [=] { detail::suspend(rank->comm()); }});
  });
}

EXPORT_AS(ncclCommResume, resume, ncclComm_t handle) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    submit({rank, [=] { detail::resume(rank->comm()); }});
  });
}

EXPORT_AS(ncclAllReduceConfig, allreduce, const void* in, void* out, size_t count,
          ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
          const CallConfig* config) {
  return configured(config, [&] { return ncclAllReduce(in, out, count, type, op, comm, stream); });
}

EXPORT_AS(ncclReduceConfig, reduce, const void* in, void* out, size_t count, ncclDataType_t type,
          ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
          const CallConfig* config) {
  return configured(config,
                    [&] { return ncclReduce(in, out, count, type, op, root, comm, stream); });
}

EXPORT_AS(ncclReduceScatterConfig, reduce_scatter, const void* in, void* out, size_t count,
          ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
          const CallConfig* config) {
  return configured(config,
                    [&] { return ncclReduceScatter(in, out, count, type, op, comm, stream); });
}

EXPORT_AS(ncclBroadcastConfig, broadcast, const void* in, void* out, size_t count,
          ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t stream,
          const CallConfig* config) {
  return configured(config,
                    [&] { return ncclBroadcast(in, out, count, type, root, comm, stream); });
}

EXPORT_AS(ncclGatherConfig, gather, const void* in, void* out, size_t count, ncclDataType_t type,
          int root, ncclComm_t comm, cudaStream_t stream, const CallConfig* config) {
  return configured(config, [&] { return ncclGather(in, out, count, type, root, comm, stream); });
}

EXPORT_AS(ncclScatterConfig, scatter, const void* in, void* out, size_t count, ncclDataType_t type,
          int root, ncclComm_t comm, cudaStream_t stream, const CallConfig* config) {
  return configured(config, [&] { return ncclScatter(in, out, count, type, root, comm, stream); });
}

EXPORT_AS(ncclAllGatherConfig, allgather, const void* in, void* out, size_t count,
          ncclDataType_t type, ncclComm_t comm, cudaStream_t stream, const CallConfig* config) {
  return configured(config, [&] { return ncclAllGather(in, out, count, type, comm, stream); });
}

EXPORT_AS(ncclAlltoAllConfig, alltoall, const void* in, void* out, size_t count,
          ncclDataType_t type, ncclComm_t comm, cudaStream_t stream, const CallConfig* config) {
  return configured(config, [&] { return ncclAlltoAll(in, out, count, type, comm, stream); });
}

}  // namespace tutti::nccl
