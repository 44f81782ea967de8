// Stands in for NCCL on the emulated GPU, whose memory the host can use. A group runs as a host
// function on its stream, and moves bytes through rings in a memory file. As with NCCL, nothing is
// compared, and a call that lacks its peer ends only by an abort.
//
// STAND_IN_NCCL_FAULT makes this process fail at "init" or "second init", in its "first" group, or
// "later" in one of 12345 bytes. The error shows only in ncclCommGetAsyncError, and the group never
// ends. With "waits", the process never finishes its init. With "launch", a group of 12345 bytes is
// refused.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

constexpr int kMaxRanks = 20;
constexpr size_t kRingBytes = 65536;

struct Ring {
  std::atomic<size_t> written;
  std::atomic<size_t> read;
  std::array<char, kRingBytes> bytes;
};
using Rings = std::array<std::array<Ring, kMaxRanks>, kMaxRanks>;

namespace {

bool has_fault(const std::string& when) {
  const char* fault = std::getenv("STAND_IN_NCCL_FAULT");  // NOLINT(concurrency-mt-unsafe)
  return fault != nullptr && fault == when;
}

// NOLINTBEGIN(bugprone-branch-clone): the types differ.
template <class Visit>
void with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8:
      return visit(int8_t());
    case ncclUint8:
      return visit(uint8_t());
    case ncclInt32:
      return visit(int32_t());
    case ncclUint32:
      return visit(uint32_t());
    case ncclInt64:
      return visit(int64_t());
    case ncclUint64:
      return visit(uint64_t());
    case ncclFloat16:
      return visit(__half());
    case ncclBfloat16:
      return visit(__nv_bfloat16());
    case ncclFloat32:
      return visit(float());
    default:
      return visit(double());
  }
}
// NOLINTEND(bugprone-branch-clone)

size_t size_of(ncclDataType_t type) {
  size_t size = 0;
  with_type(type, [&](auto element) { size = sizeof element; });
  return size;
}

// total[i] = total[i] op next[i * stride]
void combine(char* total, const char* next, size_t stride, size_t count, ncclDataType_t type,
             ncclRedOp_t op) {
  with_type(type, [&](auto element) {
    using T = decltype(element);
    using Wide = std::conditional_t<std::is_integral_v<T>, uint64_t, double>;
    for (size_t i = 0; i < count; ++i) {
      T& a = reinterpret_cast<T*>(total)[i];
      const T b = reinterpret_cast<const T*>(next)[i * stride];
      if (op == ncclMin || op == ncclMax)
        a = (b < a) == (op == ncclMin) ? b : a;
      else
        a = T(op == ncclProd ? Wide(a) * Wide(b) : Wide(a) + Wide(b));
    }
  });
}

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  Rings* rings;
  int rank;
  int size;
  std::map<int, std::vector<char>> factors{};
  int last_op = ncclNumOps;
  std::atomic<ncclResult_t> error{ncclSuccess};
  std::atomic<bool> is_aborted{false};
  std::atomic<int> captured_groups{0};  // Those in graphs that live.
};

namespace {

struct Transfer {
  bool sending;
  int peer;
  char* data;
  size_t bytes;
};

// One rank's calls, as what runs before its transfers, those, and what runs after them.
struct Group {
  ncclComm* comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<std::function<void()>> before;
  std::list<Transfer> transfers;
  std::vector<std::function<void()>> after;

  bool advance(Transfer& transfer) const {
    Ring& ring = transfer.sending ? (*comm->rings)[comm->rank][transfer.peer]
                                  : (*comm->rings)[transfer.peer][comm->rank];
    std::atomic<size_t>& own = transfer.sending ? ring.written : ring.read;
    const size_t filled = ring.written - ring.read;
    const size_t bytes = std::min({transfer.bytes, transfer.sending ? kRingBytes - filled : filled,
                                   kRingBytes - own % kRingBytes});
    char* slot = &ring.bytes[own % kRingBytes];
    std::memcpy(transfer.sending ? slot : transfer.data, transfer.sending ? transfer.data : slot,
                bytes);
    own += bytes;
    transfer.data += bytes;
    transfer.bytes -= bytes;
    return bytes > 0;
  }

  void run() {
    if (has_fault("first") ||
        (has_fault("later") && !transfers.empty() && transfers.front().bytes == 12345))
      comm->error = ncclRemoteError;
    for (const auto& step : before) step();
    while (!transfers.empty() && !comm->is_aborted) {
      std::set<std::pair<bool, int>> busy;
      bool has_moved = false;
      for (Transfer& transfer : transfers) {
        if (comm->error == ncclSuccess && busy.emplace(transfer.sending, transfer.peer).second)
          has_moved |= advance(transfer);
      }
      transfers.remove_if([](const Transfer& transfer) { return transfer.bytes == 0; });
      if (!has_moved) usleep(100);
    }
    for (const auto& step : after) step();
  }
};

thread_local int depth = 0;
thread_local std::map<ncclComm*, Group> open_groups;

ncclResult_t add(ncclComm* comm, cudaStream_t stream, const std::function<void(Group&)>& call) {
  ncclGroupStart();
  Group& group = open_groups[comm];
  group.comm = comm;
  group.stream = stream;
  call(group);
  return ncclGroupEnd();
}

// Rank `root`, or with -1 every rank, gets the reduction of the `count` elements at `in`.
void add_reduction(Group& group, const char* in, void* out, size_t count, ncclDataType_t type,
                   ncclRedOp_t op, int root) {
  const ncclComm& comm = *group.comm;
  const size_t bytes = count * size_of(type);
  const auto inputs = std::make_shared<std::vector<char>>((comm.size + 1) * bytes);
  char* own = inputs->data() + comm.size * bytes;
  const std::vector<char> factor =
      op >= static_cast<int>(ncclNumOps) ? comm.factors.at(op) : std::vector<char>();
  group.before.emplace_back([=, kept = inputs] {
    std::memcpy(own, in, bytes);
    if (!factor.empty()) combine(own, factor.data(), 0, count, type, ncclProd);
  });
  const bool is_target = root < 0 || root == comm.rank;
  for (int peer = 0; peer < comm.size; ++peer) {
    if (root < 0 || root == peer) group.transfers.push_back({true, peer, own, bytes});
    if (is_target) group.transfers.push_back({false, peer, inputs->data() + peer * bytes, bytes});
  }
  if (!is_target) return;
  group.after.emplace_back([=, size = comm.size] {
    for (int peer = 1; peer < size; ++peer)
      combine(inputs->data(), inputs->data() + peer * bytes, 1, count, type, op);
    std::memcpy(out, inputs->data(), bytes);
  });
}

void count_if_captured(ncclComm* comm, cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph);
  if (status == cudaStreamCaptureStatusNone) return;
  ++comm->captured_groups;
  cudaUserObject_t handle = nullptr;
  cudaUserObjectCreate(
      &handle, comm, [](void* it) { --static_cast<ncclComm*>(it)->captured_groups; }, 1,
      cudaUserObjectNoDestructorSync);
  cudaGraphRetainUserObject(graph, handle, 1, cudaGraphUserObjectMove);
}

char* bytes_at(const void* data) { return static_cast<char*>(const_cast<void*>(data)); }

}  // namespace

ncclResult_t ncclGetVersion(int* version) {
  *version = 23000;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "remote process exited"; }
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "the stand-in's fault"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const int file = memfd_create("nccl", MFD_CLOEXEC);
  (void)std::snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), file);
  return ftruncate(file, sizeof(Rings)) == 0 ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* /*config*/) {
  const int file = open(id.internal, O_RDWR | O_CLOEXEC);
  void* rings = mmap(nullptr, sizeof(Rings), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *comm = new ncclComm{static_cast<Rings*>(rings), rank, size};
  static std::atomic<int> inits{0};
  if (has_fault("init") || (++inits == 2 && has_fault("second init")))
    (*comm)->error = ncclSystemError;
  if (has_fault("waits")) (*comm)->error = ncclInProgress;
  return ncclInProgress;
}

ncclResult_t ncclCommInitAll(ncclComm_t* comms, int size, const int* /*devices*/) {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  for (int rank = 0; rank < size; ++rank)
    ncclCommInitRankConfig(comms + rank, size, id, rank, nullptr);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t /*comm*/) { return ncclSuccess; }

// The communicator stays, since its groups may still be queued. As in NCCL, it returns only once no
// graph holds any of them.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  comm->is_aborted = true;
  while (comm->captured_groups > 0) usleep(1000);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (--depth > 0) return ncclSuccess;
  for (auto& [comm, group] : std::exchange(open_groups, {})) {
    cudaStream_t stream = group.stream;
    if (has_fault("launch") && !group.transfers.empty() && group.transfers.front().bytes == 12345)
      return ncclSystemError;
    count_if_captured(comm, stream);
    // A graph runs it again, so it is never freed.
    const auto run = [](void* it) { Group(*static_cast<Group*>(it)).run(); };
    // From another thread, as NCCL does for a communicator that does not block.
    std::thread(cudaLaunchHostFunc, stream, run, new Group(std::move(group))).join();
  }
  return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t /*residence*/, ncclComm_t comm) {
  *op = static_cast<ncclRedOp_t>(++comm->last_op);
  comm->factors[*op].assign(bytes_at(scalar), bytes_at(scalar) + size_of(type));
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return comm->factors.erase(op) > 0 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, [&](Group& group) {
    group.transfers.push_back({true, peer, bytes_at(in), count * size_of(type)});
  });
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, [&](Group& group) {
    group.transfers.push_back({false, peer, bytes_at(out), count * size_of(type)});
  });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int peer = 0; comm->rank == root && peer < comm->size; ++peer)
    ncclSend(in, count, type, peer, comm, stream);
  ncclRecv(out, count, type, root, comm, stream);
  return ncclGroupEnd();
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int root = 0; root < comm->size; ++root)
    ncclBroadcast(in, bytes_at(out) + root * count * size_of(type), count, type, root, comm,
                  stream);
  return ncclGroupEnd();
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add(comm, stream,
             [&](Group& group) { add_reduction(group, bytes_at(in), out, count, type, op, root); });
}

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return ncclReduce(in, out, count, type, op, -1, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  ncclGroupStart();
  for (int root = 0; root < comm->size; ++root)
    ncclReduce(bytes_at(in) + root * count * size_of(type), out, count, type, op, root, comm,
               stream);
  return ncclGroupEnd();
}
