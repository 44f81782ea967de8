#pragma once

#include <functional>
#include <memory>

#include "benchmarks/flags.h"

namespace tutti::bench {

// One row of the table, on one rank.
struct Case {
  Kind kind;
  DataType type;
  Op op;
  int root;
  int rank;
  int ranks;
  size_t count;  // Of one part.
  bool in_place = false;
  std::vector<std::byte*> ins{};  // One for each of the rank's buffers.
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

// One way of one library to run a case. It may return before the stream has.
struct Variant {
  std::string name;
  std::function<void()> run;
};

class Contender {
 public:
  virtual ~Contender() = default;
  virtual std::string version() const { return {}; }
  // None where the library has no such call. The fastest counts.
  virtual std::vector<Variant> variants(const Case& row) = 0;
};

// What a contender may use to set itself up.
struct Context {
  const Flags& flags;
  Communicator& comm;
  int ranks_on_gpu;
};

std::unique_ptr<Contender> make_tutti(const Context& context);
std::unique_ptr<Contender> make_mpi(const Context& context);
std::unique_ptr<Contender> make_gloo(const Context& context);
std::unique_ptr<Contender> make_nccl(const Context& context);

// The 64 tensors of an allreduce_batch, as offsets and counts of elements.
std::vector<std::pair<size_t, size_t>> cut_batch(const Case& row);

// Starts MPI, and ends it when the result goes.
std::shared_ptr<void> start_mpi();
Communicator connect_over_mpi(const Config& config);

}  // namespace tutti::bench
