#pragma once

// NCCL is loaded on first use. A build without NCCL's header has the stubs in nccl_absent.cc.

#include "cuda/routes/route.h"

namespace tutti::cuda {

bool can_load_nccl();

// NCCL among the distinct GPUs of one rank. Each replica's work goes on its own stream.
class LocalNccl {
 public:
  // Null if NCCL refuses these devices.
  static std::unique_ptr<LocalNccl> make(const std::vector<int>& devices, const Log& log);
  static bool can_reduce(const Reduction& reduction);
  virtual ~LocalNccl() = default;

  // For an average, leaves the scaled sum that `Reduction::partial` describes.
  virtual void reduce(const Plan& plan, std::span<const cudaStream_t> streams, int root) = 0;
  virtual void broadcast(const Plan& plan, std::span<const cudaStream_t> streams, int root) = 0;
};

}  // namespace tutti::cuda
