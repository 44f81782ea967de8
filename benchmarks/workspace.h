#pragma once

#include "benchmarks/case.h"

namespace tutti::bench {

// Host memory or one GPU, behind the few operations that a benchmark needs.
class Machine {
 public:
  // Collective. Spreads a host's ranks over its GPUs.
  static std::unique_ptr<Machine> make(const Flags& flags, Communicator& comm);
  virtual ~Machine() = default;

  virtual std::string describe() const = 0;
  virtual Location location() const = 0;
  // Ordinary memory, which lives as long as the machine. A rank's buffers spread over the GPUs.
  virtual std::byte* allocate(size_t bytes, int buffer) = 0;
  virtual void write(std::byte* data, size_t bytes,
                     const std::function<void(std::byte*)>& fill) = 0;
  virtual const std::byte* read(const std::byte* data, size_t bytes) = 0;

  virtual int ranks_on_gpu() const { return 0; }
  virtual StreamView stream() const { return {}; }
  virtual void synchronize() {}
  virtual void run_a_kernel() {}
  // Queues a matrix product on another stream, if this is the first rank on its GPU.
  virtual void multiply() {}
  // The least that an allreduce on one GPU can take: a copy of each buffer.
  virtual std::unique_ptr<Contender> copy_bound() { return nullptr; }
};

// A rank's inputs and outputs, each large enough for every case.
class Workspace {
 public:
  static size_t bytes_for(const Flags& flags, int ranks);
  // With `comm`, they come from its `allocate`.
  Workspace(Machine& machine, size_t bytes, int buffers, Communicator* comm);

  Case place(Case row, bool in_place) const;

 private:
  std::vector<RegisteredMemory> owners_;
  std::vector<std::byte*> ins_;
  std::vector<std::byte*> outs_;
};

}  // namespace tutti::bench
