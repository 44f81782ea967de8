#pragma once

#include <functional>
#include <memory>

#include "benchmarks/flags.h"

namespace tutti::bench {

// One call to time, as one rank makes it: a row of the printed table.
struct Case {
  Kind kind;
  DataType type;
  Op op;
  int root;
  int rank;
  int ranks;
  size_t count;  // Elements in one rank's part.
  bool in_place = false;
  bool misaligned = false;
  std::vector<std::byte*> ins{};  // One pointer per local buffer (--buffers).
  std::vector<std::byte*> outs{};
  StreamView stream{};
  Compression compression = Compression::none;
  size_t row_length = 1;  // Of a norm.
  bool skewed = false;
  std::byte* counts =
      nullptr;  // alltoallv_dynamic: the counts to send, and room for those that come.

  static constexpr float kEpsilon = 1e-5F;

  bool has_counts() const { return kind == Kind::alltoallv || kind == Kind::alltoallv_dynamic; }
  bool is_alltoall() const { return kind == Kind::alltoall || has_counts(); }
  bool is_norm() const { return kind == Kind::allreduce_rms_norm; }
  bool is_allreduce() const {
    return kind == Kind::allreduce || kind == Kind::allreduce_batch || is_norm();
  }
  bool takes_compression() const {
    return kind == Kind::allreduce || kind == Kind::broadcast || kind == Kind::allgather ||
           kind == Kind::reduce_scatter;
  }
  bool reduces() const {
    return is_allreduce() || kind == Kind::reduce || kind == Kind::reduce_scatter;
  }
  bool has_root() const {
    return kind == Kind::broadcast || kind == Kind::reduce || kind == Kind::gather ||
           kind == Kind::scatter;
  }
  bool has_output() const { return rank == root || (kind != Kind::reduce && kind != Kind::gather); }
  size_t in_parts() const {
    return is_alltoall() || kind == Kind::reduce_scatter || kind == Kind::scatter ? ranks : 1;
  }
  size_t out_parts() const {
    return is_alltoall() || kind == Kind::allgather || kind == Kind::gather ? ranks : 1;
  }
  size_t part_bytes() const { return count * size_of(type); }
  // The elements that each rank sends to `target`, and where those start in an input with parts.
  size_t count_for(int target) const {
    return target == 0 ? count + (ranks - 1) * skew() : count - skew();
  }
  size_t offset_for(int target) const {
    return target == 0 ? 0 : count_for(0) + (target - 1) * count_for(1);
  }
  // Whole multiples of 16 elements, as tokens are.
  size_t skew() const { return skewed ? count / 64 * 16 : 0; }
  size_t bytes() const { return part_bytes() * std::max(in_parts(), out_parts()); }
  // Sets `count` so that the larger of the input and the output has about `bytes`.
  void resize(size_t bytes) {
    const size_t elements = bytes / size_of(type) / std::max(in_parts(), out_parts());
    count = kind == Kind::barrier ? 0 : std::max<size_t>(elements / row_length, 1) * row_length;
  }
  bool is_only_in_place() const {
    return kind == Kind::broadcast || kind == Kind::allreduce_batch || kind == Kind::barrier;
  }
  // The libraries differ on what "in place" means for these, or have no such form.
  bool is_only_out_of_place() const {
    return (kind >= Kind::reduce_scatter && kind <= Kind::sendrecv) || kind > Kind::barrier;
  }
  // That of a norm holds its three inputs, so that all are written anew before the checked call.
  Buffer in() const {
    return {ins[0], is_norm() ? 2 * count + row_length : count * in_parts(), type};
  }
  Buffer out() const { return {outs[0], count_for(rank) * out_parts(), type}; }
  Buffer summand() const { return {ins[0], count, type}; }
  Buffer residual() const { return {ins[0] + part_bytes(), count, type}; }
  Buffer weight() const { return {ins[0] + 2 * part_bytes(), row_length, type}; }
  Buffer in_counts() const { return {reinterpret_cast<int64_t*>(counts), ranks}; }
  Buffer out_counts() const { return {reinterpret_cast<int64_t*>(counts) + ranks, ranks}; }
};

// One way in which a library can run a case, such as one of its algorithms. On a GPU, `run` may
// return before the work on the stream has finished.
struct Variant {
  std::string name;
  std::function<void()> run;
};

// A library to time: tutti, or a peer named in --compare.
class Backend {
 public:
  virtual ~Backend() = default;
  virtual std::string version() const { return {}; }
  // Empty if the library lacks the call. The table shows the fastest variant.
  virtual std::vector<Variant> variants(const Case& row) = 0;
  // Collective. Memory that the library has registered, or null if it works on ordinary memory.
  virtual std::byte* allocate(size_t /*bytes*/) { return nullptr; }
};

// What a backend may use to set itself up.
struct Context {
  const Flags& flags;
  Communicator& comm;
  int ranks_on_gpu;
};

std::unique_ptr<Backend> make_tutti(const Context& context);
std::unique_ptr<Backend> make_mpi(const Context& context);
std::unique_ptr<Backend> make_oneccl(const Context& context);
std::unique_ptr<Backend> make_gloo(const Context& context);
std::unique_ptr<Backend> make_nccl(const Context& context, bool registered);

// Splits the buffer of an allreduce_batch into 64 buffers: (offset, count) pairs, in elements.
std::vector<std::pair<size_t, size_t>> split_batch(const Case& row);

// Calls MPI_Init. Destroying the result calls MPI_Finalize.
std::shared_ptr<void> start_mpi();
Communicator connect_over_mpi(const Config& config);

}  // namespace tutti::bench
