#pragma once

#include <condition_variable>

#include "cuda/nccl/library.h"
#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

// One rank of an NCCL communicator that fails together with tutti's. A watchdog thread fails
// tutti's on NCCL's asynchronous errors, and aborts NCCL's on any failure, which ends its kernels.
class NcclComm {
 public:
  // Collective. Runs a trial allreduce, and throws Unusable on all ranks if any has a problem.
  explicit NcclComm(const SetupContext& setup);
  ~NcclComm();

  // Has `calls` make NCCL's calls on the stream that it is given, as one group. Returns once they
  // are ordered on `stream`. `calls` must not call CUDA, which could block and so hold up an abort.
  void submit(const Call& call, cudaStream_t stream,
              const std::function<void(ncclComm_t, cudaStream_t)>& calls);
  // For `calls`: a sum that first multiplies this rank's terms. It lasts until `submit` returns.
  ncclRedOp_t make_scaled_sum(DataType type, double factor);

 private:
  struct Abort {
    void operator()(ncclComm_t comm) const { nccl().ncclCommAbort(comm); }
  };

  // Throws if NCCL has failed.
  bool is_ready() const;
  void run_trial(const SetupContext& setup);
  void watch();
  void finalize();

  HostComm& host_comm_;
  DeviceQueue& queue_;
  int device_;
  std::mutex mutex_;  // Guards the rest, and keeps the abort out of a call.
  std::unique_ptr<ncclComm, Abort> comm_;
  std::optional<ncclRedOp_t> scaled_sum_;
  bool is_closing_ = false;
  std::condition_variable closing_;
  std::thread watchdog_;
};

}  // namespace tutti::cuda
