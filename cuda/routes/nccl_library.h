#pragma once

#include <nccl.h>
#include <tutti/cuda/check.h>

#include <optional>

#include "core/arithmetic.h"
#include "core/shared_library.h"

namespace tutti::cuda {

struct Nccl {
  // NCCL calls its own functions by name, and would reach libtutti-nccl's, and so tutti again.
  Nccl() {
    constexpr const char* kMark = "tutti_stands_in_for_nccl";
    if (dlsym(RTLD_DEFAULT, kMark) != nullptr || library.has(kMark))
      fail(ErrorCode::unsupported, "libtutti-nccl stands in for NCCL in this process");
  }

  SharedLibrary library{"libnccl.so.2", "the nccl route"};
  TUTTI_IMPORT(ncclAllGather);
  TUTTI_IMPORT(ncclAllReduce);
  TUTTI_IMPORT(ncclBroadcast);
  TUTTI_IMPORT(ncclCommAbort);
  TUTTI_IMPORT(ncclCommFinalize);
  TUTTI_IMPORT(ncclCommGetAsyncError);
  TUTTI_IMPORT(ncclCommInitAll);
  TUTTI_IMPORT(ncclCommInitRankConfig);
  TUTTI_IMPORT(ncclGetErrorString);
  TUTTI_IMPORT(ncclGetLastError);
  TUTTI_IMPORT(ncclGetUniqueId);
  TUTTI_IMPORT(ncclGroupEnd);
  TUTTI_IMPORT(ncclGroupStart);
  TUTTI_IMPORT(ncclRecv);
  TUTTI_IMPORT(ncclReduce);
  TUTTI_IMPORT(ncclReduceScatter);
  TUTTI_IMPORT(ncclSend);
};

inline const Nccl& nccl() {
  static const Nccl loaded;
  return loaded;
}

// A type of its own, since the public check of an ncclResult_t needs NCCL at link time.
struct NcclStatus {
  ncclResult_t code;
};

template <>
struct StatusTraits<NcclStatus> {
  static bool ok(NcclStatus status) {
    return status.code == ncclSuccess || status.code == ncclInProgress;
  }
  static std::string describe(NcclStatus status) {
    return fmt::format("{}: {}", nccl().ncclGetErrorString(status.code),
                       nccl().ncclGetLastError(nullptr));
  }
};

#define TUTTI_CHECK_NCCL(call) TUTTI_CHECK(NcclStatus{call})

// Queues the calls that `calls` makes as one group, which is closed even if it throws.
template <class Calls>
void nccl_group(Calls calls) {
  TUTTI_CHECK_NCCL(nccl().ncclGroupStart());
  try {
    calls();
  } catch (...) {
    nccl().ncclGroupEnd();
    throw;
  }
  TUTTI_CHECK_NCCL(nccl().ncclGroupEnd());
}

struct NcclReduction {
  ncclDataType_t type;
  ncclRedOp_t op;
};

// Nothing where NCCL has no such reduction. Its 8-bit floats need newer GPUs, and saturate
// otherwise.
inline std::optional<NcclReduction> to_nccl(const Reduction& reduction) {
  if (reduction.op > Op::max) return std::nullopt;
  const ncclRedOp_t op = reduction.op == Op::sum       ? ncclSum
                         : reduction.op == Op::product ? ncclProd
                         : reduction.op == Op::min     ? ncclMin
                                                       : ncclMax;
  switch (reduction.type) {
    case DataType::i8:
      return {{ncclInt8, op}};
    case DataType::u8:
      return {{ncclUint8, op}};
    case DataType::i32:
      return {{ncclInt32, op}};
    case DataType::u32:
      return {{ncclUint32, op}};
    case DataType::i64:
      return {{ncclInt64, op}};
    case DataType::u64:
      return {{ncclUint64, op}};
    case DataType::f16:
      return {{ncclFloat16, op}};
    case DataType::bf16:
      return {{ncclBfloat16, op}};
    case DataType::f32:
      return {{ncclFloat32, op}};
    case DataType::f64:
      return {{ncclFloat64, op}};
    default:
      return std::nullopt;
  }
}

}  // namespace tutti::cuda
