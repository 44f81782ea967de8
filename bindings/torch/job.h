#pragma once

// The ranks that connected together, from which process groups are made.

#include <tutti/tutti.h>

#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "interpreter.h"

namespace tutti::pytorch {

// A communicator, and its members by their numbers at connect. Ctrl-C ends the calls here.
struct Members {
  std::shared_ptr<Communicator> comm;
  std::vector<int> job_ranks;

  Members subgroup(const std::vector<int>& chosen_job_ranks, milliseconds timeout) const;
  Members shrink() const;
};

// Holds a root communicator that carries no calls, and so outlasts the failure of any group. Groups
// are subgroups of it: they need no store or port, and each hears when the root shrinks.
class Job {
 public:
  // `connect_timeout` is for the rendezvous, and `timeout` for a later shrink.
  static std::shared_ptr<Job> connect(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                                      int size, bool has_gpu, milliseconds connect_timeout,
                                      milliseconds timeout);
  Job(Members root, bool has_gpus) : root_(std::move(root)), has_gpus_(has_gpus) {}

  Members root() const;
  // Whether any rank has one.
  bool has_gpus() const { return has_gpus_; }
  // Agrees with the other ranks on who is left. They become the root.
  Members shrink();

 private:
  mutable std::mutex mutex_;
  Members root_;
  const bool has_gpus_;
};

}  // namespace tutti::pytorch
