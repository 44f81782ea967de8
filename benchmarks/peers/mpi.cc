// MPI. Device buffers go through pinned host memory, as an MPI that is not CUDA-aware needs.

#include <mpi.h>

#include <climits>
#include <map>

#include <tutti/mpi.h>

#include "benchmarks/case.h"

#ifdef BENCH_CUDA
#include <tutti/cuda.h>
#endif

namespace tutti::bench {
namespace {

class Mpi final : public Backend {
 public:
  std::string version() const override {
    std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
    int length = 0;
    MPI_Get_library_version(text.data(), &length);
    const std::string all = text.data();
    return all.substr(0, all.find_first_of(",\n"));
  }

  std::vector<Variant> variants(const Case& row) override {
    static const std::map<DataType, MPI_Datatype> kTypes{
        {DataType::i8, MPI_INT8_T},    {DataType::u8, MPI_UINT8_T},   {DataType::i16, MPI_INT16_T},
        {DataType::u16, MPI_UINT16_T}, {DataType::i32, MPI_INT32_T},  {DataType::u32, MPI_UINT32_T},
        {DataType::i64, MPI_INT64_T},  {DataType::u64, MPI_UINT64_T}, {DataType::f32, MPI_FLOAT},
        {DataType::f64, MPI_DOUBLE}};
    static const std::map<Op, MPI_Op> kOps{{Op::sum, MPI_SUM},      {Op::product, MPI_PROD},
                                           {Op::min, MPI_MIN},      {Op::max, MPI_MAX},
                                           {Op::bit_and, MPI_BAND}, {Op::bit_or, MPI_BOR},
                                           {Op::bit_xor, MPI_BXOR}};
    if (!kTypes.contains(row.type) || !kOps.contains(row.op) || row.count > INT_MAX ||
        row.ins.size() > 1)
      return {};
    const auto run_on = [row, type = kTypes.at(row.type), op = kOps.at(row.op)](
                            std::byte* in, std::byte* out) { call(row, in, out, type, op); };
    if (!row.stream.is_set())
      return {{"", [=, in = row.ins[0], out = row.outs[0]] { run_on(in, out); }}};
#ifdef BENCH_CUDA
    if (pinned_.size() < 2 * row.bytes()) pinned_ = cuda::PinnedBuffer<std::byte>(2 * row.bytes());
    std::byte* in =
        pinned_.data() + (row.in_place && row.ins[0] > row.outs[0] ? row.ins[0] - row.outs[0] : 0);
    std::byte* out = row.in_place ? in + (row.outs[0] - row.ins[0]) : in + row.bytes();
    return {
        { "through the host",
          [=] {
            const bool sends =
                row.rank == row.root || (row.kind != Kind::broadcast && row.kind != Kind::scatter);
            if (sends) cuda::copy_to_host(in, row.ins[0], row.in().bytes(), row.stream);
            cuda::synchronize(row.stream);
            run_on(in, out);
            if (row.has_output())
              cuda::copy_to_device(row.outs[0], out, row.out().bytes(), row.stream);
          } }};
#else
    return {};
#endif
  }

 private:
  static int call(const Case& row, std::byte* in, std::byte* out, MPI_Datatype type, MPI_Op op) {
    const int count = static_cast<int>(row.count);
    const void* from = row.in_place ? MPI_IN_PLACE : in;
    MPI_Comm world = MPI_COMM_WORLD;
    switch (row.kind) {
      case Kind::broadcast:
        return MPI_Bcast(out, count, type, row.root, world);
      case Kind::reduce:
        return MPI_Reduce(row.rank == row.root ? from : in, out, count, type, op, row.root, world);
      case Kind::allgather:
        return MPI_Allgather(from, count, type, out, count, type, world);
      case Kind::reduce_scatter:
        return MPI_Reduce_scatter_block(in, out, count, type, op, world);
      case Kind::alltoall:
      case Kind::alltoallv:
        return MPI_Alltoall(in, count, type, out, count, type, world);
      case Kind::gather:
        return MPI_Gather(in, count, type, out, count, type, row.root, world);
      case Kind::scatter:
        return MPI_Scatter(in, count, type, out, count, type, row.root, world);
      case Kind::sendrecv:
        return MPI_Sendrecv(in, count, type, (row.rank + 1) % row.ranks, 0, out, count, type,
                            (row.rank + row.ranks - 1) % row.ranks, 0, world, MPI_STATUS_IGNORE);
      case Kind::barrier:
        return MPI_Barrier(world);
      default:
        return MPI_Allreduce(from, out, count, type, op, world);
    }
  }

#ifdef BENCH_CUDA
  cuda::PinnedBuffer<std::byte> pinned_;
#endif
};

}  // namespace

std::shared_ptr<void> start_mpi() {
  MPI_Init(nullptr, nullptr);
  return {nullptr, [](void*) { MPI_Finalize(); }};
}

Communicator connect_over_mpi(const Config& config) { return mpi::connect(MPI_COMM_WORLD, config); }

std::unique_ptr<Backend> make_mpi(const Context& /*context*/) { return std::make_unique<Mpi>(); }

}  // namespace tutti::bench
