#pragma once

#include "benchmarks/case.h"
#include "core/rms_norm.h"

namespace tutti::bench {

// Host memory or one GPU, behind the few operations that a benchmark needs.
class Machine {
 public:
  // Collective. Spreads a host's ranks over its GPUs.
  static std::unique_ptr<Machine> make(const Flags& flags, Communicator& comm);
  virtual ~Machine() = default;

  virtual std::string describe() const = 0;
  virtual Location location() const = 0;
  // Unregistered memory, freed with this object. `buffer` is the index among the rank's buffers,
  // which go round-robin over the GPUs.
  virtual std::byte* allocate(size_t bytes, int buffer) = 0;
  virtual void write(std::byte* data, size_t bytes,
                     const std::function<void(std::byte*)>& fill) = 0;
  virtual const std::byte* read(const std::byte* data, size_t bytes) = 0;

  virtual void normalize(const NormArgs& args) { add_and_normalize(args); }

  virtual int ranks_on_gpu() const { return 0; }
  virtual StreamView stream() const { return {}; }
  virtual void synchronize() {}
  // Returns a function that queues again all that `calls` queues.
  virtual std::function<void()> capture(const std::function<void()>& calls) { return calls; }
  virtual void queue_small_kernel() {}
  // Queues a matrix product on another stream, if this is the first rank on its GPU.
  virtual void queue_matmul() {}
  // A backend that only copies each buffer once: a lower bound on an allreduce's time on one GPU.
  virtual std::unique_ptr<Backend> make_copy_bound() { return nullptr; }
};

// A rank's inputs and outputs, each large enough for every case.
class Workspace {
 public:
  static size_t bytes_for(const Flags& flags, int ranks);
  // If `comm` is not null, the buffers are registered memory from `comm->allocate`.
  Workspace(Machine& machine, size_t bytes, int buffers, Communicator* comm);
  Workspace(std::byte* in, std::byte* out) : ins_{in}, outs_{out} {}

  // Returns `row` with its pointers set to these buffers.
  Case bind(Case row, bool in_place) const;

 private:
  std::vector<RegisteredMemory> owners_;
  std::vector<std::byte*> ins_;
  std::vector<std::byte*> outs_;
};

}  // namespace tutti::bench
