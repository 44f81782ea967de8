// Collectives, sends and receives.

#include <array>

#include "call_scope.h"
#include "group.h"

namespace tutti::nccl {
namespace {

// An unknown type or op maps to an invalid value, so that tutti itself rejects the call. That uses
// up a sequence number, so this rank's next call cannot pair with the other ranks' current one.
DataType type_of(ncclDataType_t type) {
  using enum DataType;
  constexpr std::array types{i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2};
  return static_cast<size_t>(type) < types.size() ? types[type] : static_cast<DataType>(255);
}

Op op_of(ncclRedOp_t op) {
  constexpr std::array ops{Op::sum, Op::product, Op::max, Op::min, Op::avg};
  return static_cast<size_t>(op) < ops.size() ? ops[op] : static_cast<Op>(255);
}

// Whether this binding may read or write the buffer before tutti has validated the call.
bool is_safe_to_access(const ConstBuffer& buffer) {
  return buffer.data() != nullptr && buffer.count() > 0 && buffer.count() <= size_t{1} << 47 &&
         buffer.type() <= DataType::boolean;
}

// Submits `call(comm, scope)`. `data` decides between host and device, so it must be a buffer that
// every rank passes, and not only the root.
template <class Call>
ncclResult_t collective(ncclComm_t handle, const void* data, cudaStream_t stream, Call call) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    const bool on_device = CallScope::is_on_device(*rank, data, stream);
    const auto run = [=, &rank = *rank] {
      CallScope scope(rank, on_device, stream);
      call(rank.comm(), scope);
    };
    submit({rank, run, stream, on_device});
  });
}

// Submits `call(comm, in, options)`, after applying the scalar of a PreMulSum op. If `scatters`,
// the input holds `part.count()` elements for each rank; otherwise `part` is the whole input.
template <class Call>
ncclResult_t reduction(ConstBuffer part, bool scatters, ncclRedOp_t op, ncclComm_t handle,
                       cudaStream_t stream, Call call) {
  std::optional<Factor> factor;  // Copied now: the op may be destroyed before its group ends.
  if (const auto result = guarded([&] { factor = Rank::find(handle)->factor(op); })) return result;
  return collective(handle, part.data(), stream, [=](Communicator& comm, CallScope& scope) {
    ConstBuffer in{part.data(), part.count() * (scatters ? comm.size() : 1), part.type()};
    Options options{.op = op_of(op), .stream = scope.stream()};
    if (factor && factor->type == in.type()) {
      options.op = Op::sum;
      options.scale = as_scale(*factor);
      if (!options.scale && is_safe_to_access(in)) {
        if (factor->on_device != nullptr && !scope.stream().is_set())
          throw_invalid("the scalar is on a GPU, but the buffers are on the host");
        void* product = scope.temporary(in.bytes());
        premultiply(in, product, *factor, scope.stream());
        in = {product, in.count(), in.type()};
      }
    }
    return call(comm, in, options);
  });
}

ncclResult_t message(const Message& message, ncclComm_t handle, cudaStream_t stream) {
  return guarded([&] {
    const auto rank = Rank::find(handle);
    if (message.peer < 0) throw_invalid("peer is " + std::to_string(message.peer));
    if (message.buffer.type() > DataType::boolean) throw_invalid("datatype is unknown");
    const void* data = message.buffer.count() > 0 ? message.buffer.data() : nullptr;
    submit({rank, message, stream, CallScope::is_on_device(*rank, data, stream)});
  });
}

}  // namespace
}  // namespace tutti::nccl

using namespace tutti;
using namespace tutti::nccl;

extern "C" {

ncclResult_t ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return reduction({in, count, type_of(type)}, false, op, handle, stream,
                   [=](Communicator& comm, ConstBuffer from, const Options& options) {
                     return comm.allreduce(from, {out, count, from.type()}, options);
                   });
}

ncclResult_t ncclReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t handle, cudaStream_t stream) {
  return reduction({in, count, type_of(type)}, false, op, handle, stream,
                   [=](Communicator& comm, ConstBuffer from, const Options& options) {
                     return comm.reduce(from, {out, count, from.type()}, root, options);
                   });
}

ncclResult_t ncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  return reduction({in, count, type_of(type)}, true, op, handle, stream,
                   [=](Communicator& comm, ConstBuffer from, const Options& options) {
                     return comm.reduce_scatter(from, {out, count, from.type()}, options);
                   });
}

ncclResult_t ncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, out, stream, [=](Communicator& comm, CallScope& scope) {
    const bool copies = comm.rank() == root && in != out;
    const Buffer buffer{copies && in == nullptr ? nullptr : out, count, type_of(type)};
    if (copies && is_safe_to_access(buffer)) scope.copy(out, {in, count, buffer.type()});
    return comm.broadcast(buffer, root, {.stream = scope.stream()});
  });
}

ncclResult_t ncclBcast(void* data, size_t count, ncclDataType_t type, int root, ncclComm_t handle,
                       cudaStream_t stream) {
  return ncclBroadcast(data, data, count, type, root, handle, stream);
}

ncclResult_t ncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, in, stream, [=](Communicator& comm, CallScope& scope) {
    return comm.allgather({in, count, type_of(type)}, {out, count * comm.size(), type_of(type)},
                          {.stream = scope.stream()});
  });
}

ncclResult_t ncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                        ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, in, stream, [=](Communicator& comm, CallScope& scope) {
    return comm.gather({in, count, type_of(type)}, {out, count * comm.size(), type_of(type)}, root,
                       {.stream = scope.stream()});
  });
}

ncclResult_t ncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, out, stream, [=](Communicator& comm, CallScope& scope) {
    return comm.scatter({in, count * comm.size(), type_of(type)}, {out, count, type_of(type)}, root,
                        {.stream = scope.stream()});
  });
}

ncclResult_t ncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type,
                          ncclComm_t handle, cudaStream_t stream) {
  return collective(handle, in, stream, [=](Communicator& comm, CallScope& scope) {
    const size_t total = count * comm.size();
    return comm.alltoall({in, total, type_of(type)}, {out, total, type_of(type)},
                         {.stream = scope.stream()});
  });
}

ncclResult_t ncclSend(const void* in, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  return message({{const_cast<void*>(in), count, type_of(type)}, peer, true}, handle, stream);
}

ncclResult_t ncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  return message({{out, count, type_of(type)}, peer, false}, handle, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t handle) {
  return guarded([&] {
    Factor factor{type_of(type)};
    if (factor.type > DataType::boolean) throw_invalid("datatype is unknown");
    if (scalar == nullptr) throw_invalid("scalar is null");
    if (residence == ncclScalarDevice)
      factor.on_device = scalar;
    else
      std::memcpy(&factor.bits, scalar, size_of(factor.type));
    required(op, "op") = Rank::find(handle)->add(factor);
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t handle) {
  return guarded([&] { Rank::find(handle)->remove(op); });
}

}  // extern "C"
