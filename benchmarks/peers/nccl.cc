// NCCL. Where ranks share a GPU, all their blocks must fit on it, and NCCL is tried both with its
// own number of blocks and with as many as fit.

#include <nccl.h>

#include <map>

#include <fmt/format.h>
#include <tutti/cuda.h>

#include "benchmarks/case.h"

namespace tutti::bench {
namespace {

class Nccl final : public Backend {
 public:
  Nccl(const Context& context, bool registered) : registered_(registered) {
    std::array ranks_on_gpu{context.ranks_on_gpu};
    context.comm.allreduce(ranks_on_gpu, {.op = Op::max});
    const int blocks_that_fit = std::clamp(128 / ranks_on_gpu[0], 1, 64);
    const int max_blocks = context.flags.max_blocks > 0 ? context.flags.max_blocks
                           : ranks_on_gpu[0] > 1        ? blocks_that_fit
                                                        : 0;
    add_comm(context.comm, "its own choice of blocks", 0, max_blocks);
    if (max_blocks > 0 && context.flags.threads > 0)
      add_comm(context.comm, fmt::format("{} blocks", max_blocks), max_blocks, max_blocks);
  }

  // A symmetric window, for which NCCL has its fastest kernels. It lasts until the process ends.
  std::byte* allocate(size_t bytes) override {
    if (!registered_) return nullptr;
    void* data = nullptr;
    TUTTI_CHECK(ncclMemAlloc(&data, bytes));
    for (const auto& [name, comm] : comms_) {
      ncclWindow_t window = nullptr;
      TUTTI_CHECK(
          ncclCommWindowRegister(comm.get(), data, bytes, &window, NCCL_WIN_COLL_SYMMETRIC));
    }
    return static_cast<std::byte*>(data);
  }

  std::string version() const override {
    int code = 0;
    TUTTI_CHECK(ncclGetVersion(&code));
    return fmt::format("NCCL {}.{}.{}", code / 10000, code / 100 % 100, code % 100);
  }

  std::vector<Variant> variants(const Case& row) override {
    static const std::map<DataType, ncclDataType_t> kTypes{
        {DataType::i8, ncclInt8},     {DataType::u8, ncclUint8},      {DataType::i32, ncclInt32},
        {DataType::u32, ncclUint32},  {DataType::i64, ncclInt64},     {DataType::u64, ncclUint64},
        {DataType::f16, ncclFloat16}, {DataType::bf16, ncclBfloat16}, {DataType::f32, ncclFloat32},
        {DataType::f64, ncclFloat64}};
    static const std::map<Op, ncclRedOp_t> kOps{
        {Op::sum, ncclSum}, {Op::product, ncclProd}, {Op::min, ncclMin}, {Op::max, ncclMax}};
    if (!kTypes.contains(row.type) || !kOps.contains(row.op) || row.ins.size() > 1) return {};
    std::vector<Variant> all;
    for (const auto& [name, comm] : comms_) {
      all.push_back({name, [row, comm = comm.get(), type = kTypes.at(row.type),
                            op = kOps.at(row.op)] { TUTTI_CHECK(call(row, comm, type, op)); }});
    }
    return all;
  }

 private:
  void add_comm(Communicator& tutti, const std::string& name, int min_blocks, int max_blocks) {
    ncclUniqueId id{};
    if (tutti.rank() == 0) TUTTI_CHECK(ncclGetUniqueId(&id));
    tutti.broadcast({id.internal, sizeof id.internal}, 0);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    if (min_blocks > 0) config.minCTAs = min_blocks;
    if (max_blocks > 0) config.maxCTAs = max_blocks;
    ncclComm_t comm = nullptr;
    TUTTI_CHECK_WITH(ncclCommInitRankConfig(&comm, tutti.size(), id, tutti.rank(), &config),
                     "several ranks on one GPU need NCCL 2.30");
    comms_.emplace_back(name, std::shared_ptr<ncclComm>(comm, ncclCommAbort));
  }

  static ncclResult_t call(const Case& row, ncclComm_t comm, ncclDataType_t type, ncclRedOp_t op) {
    std::byte* in = row.ins[0];
    std::byte* out = row.outs[0];
    cudaStream_t stream = row.stream.get();
    if (row.kind == Kind::allreduce_batch) {
      TUTTI_CHECK(ncclGroupStart());
      for (const auto& [first, count] : split_batch(row)) {
        std::byte* buffer = in + first * size_of(row.type);
        TUTTI_CHECK(ncclAllReduce(buffer, buffer, count, type, op, comm, stream));
      }
      return ncclGroupEnd();
    }
    if (row.is_allreduce() || row.kind == Kind::barrier)
      return ncclAllReduce(in, out, std::max<size_t>(row.count, 1), type, op, comm, stream);
    if (row.kind == Kind::broadcast)
      return ncclBroadcast(in, out, row.count, type, row.root, comm, stream);
    if (row.kind == Kind::reduce)
      return ncclReduce(in, out, row.count, type, op, row.root, comm, stream);
    if (row.kind == Kind::allgather) return ncclAllGather(in, out, row.count, type, comm, stream);
    if (row.kind == Kind::reduce_scatter)
      return ncclReduceScatter(in, out, row.count, type, op, comm, stream);

    const auto sends = [&](int source, int target) {
      return row.is_alltoall() || (row.kind == Kind::sendrecv
                                       ? target == (source + 1) % row.ranks
                                       : (row.kind == Kind::gather ? target : source) == row.root);
    };
    const size_t arriving = row.count_for(row.rank);
    TUTTI_CHECK(ncclGroupStart());
    for (int peer = 0; peer < row.ranks; ++peer) {
      if (sends(row.rank, peer))
        TUTTI_CHECK(ncclSend(in + row.offset_for(row.in_parts() > 1 ? peer : 0) * size_of(row.type),
                             row.count_for(peer), type, peer, comm, stream));
      if (sends(peer, row.rank))
        TUTTI_CHECK(ncclRecv(out + peer % row.out_parts() * arriving * size_of(row.type), arriving,
                             type, peer, comm, stream));
    }
    return ncclGroupEnd();
  }

  bool registered_;
  std::vector<std::pair<std::string, std::shared_ptr<ncclComm>>> comms_;
};

}  // namespace

std::unique_ptr<Backend> make_nccl(const Context& context, bool registered) {
  return std::make_unique<Nccl>(context, registered);
}

}  // namespace tutti::bench
