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
  std::vector<std::byte*> ins{};  // One pointer per local buffer (--buffers).
  std::vector<std::byte*> outs{};
  StreamView stream{};

  bool is_alltoall() const { return kind == Kind::alltoall || kind == Kind::alltoallv; }
  bool is_allreduce() const { return kind == Kind::allreduce || kind == Kind::allreduce_batch; }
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
  size_t bytes() const { return part_bytes() * std::max(in_parts(), out_parts()); }
  // Sets `count` so that the larger of the input and the output has about `bytes`.
  void resize(size_t bytes) {
    const size_t elements = bytes / size_of(type) / std::max(in_parts(), out_parts());
    count = kind == Kind::barrier ? 0 : std::max<size_t>(elements, 1);
  }
  bool is_only_in_place() const {
    return kind == Kind::broadcast || kind == Kind::allreduce_batch || kind == Kind::barrier;
  }
  // The libraries differ on what "in place" means for these, or have no such form.
  bool is_only_out_of_place() const {
    return kind >= Kind::reduce_scatter && kind <= Kind::sendrecv;
  }
  Buffer in() const { return {ins[0], count * in_parts(), type}; }
  Buffer out() const { return {outs[0], count * out_parts(), type}; }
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
std::unique_ptr<Backend> make_gloo(const Context& context);
std::unique_ptr<Backend> make_nccl(const Context& context, bool registered);

// Splits the buffer of an allreduce_batch into 64 buffers: (offset, count) pairs, in elements.
std::vector<std::pair<size_t, size_t>> split_batch(const Case& row);

// Calls MPI_Init. Destroying the result calls MPI_Finalize.
std::shared_ptr<void> start_mpi();
Communicator connect_over_mpi(const Config& config);

}  // namespace tutti::bench
