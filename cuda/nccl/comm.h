#pragma once

#include <condition_variable>

#include "cuda/nccl/library.h"
#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

// One rank of an NCCL communicator that fails together with tutti's. A watchdog thread fails
// tutti's on NCCL's asynchronous errors, and aborts NCCL's on any failure, which ends its kernels.
class NcclComm {
 public:
  // These two are collective, and throw Unusable on all ranks if any has a problem.
  explicit NcclComm(const SetupContext& setup);
  void run_self_test(const SetupContext& setup);
  // Begins to end NCCL's communicator, which NCCL finishes only once no graph holds its calls.
  void close();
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
  void watch();
  void finalize();
  void await_abort() const;

  std::shared_ptr<Health> health_;
  DeviceQueue& queue_;
  int device_;
  std::atomic<bool> is_closing_{false};  // Publishes nothing.
  std::atomic<bool> is_aborted_{false};  // Publishes that NCCL launches nothing more.
  std::mutex mutex_;                     // Guards the rest, and keeps the abort out of a call.
  std::unique_ptr<ncclComm, Abort> comm_;
  std::optional<ncclRedOp_t> scaled_sum_;
  std::condition_variable closing_;
  std::thread watchdog_;
};

}  // namespace tutti::cuda
