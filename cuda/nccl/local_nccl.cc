#include "cuda/nccl/local_nccl.h"
#include "cuda/nccl/library.h"

namespace tutti::cuda {
namespace {

class Clique final : public LocalNccl {
 public:
  explicit Clique(const std::vector<int>& devices)
      : first_device_(devices[0]), comms_(devices.size()) {
    TUTTI_CHECK_NCCL(
        nccl().ncclCommInitAll(comms_.data(), static_cast<int>(devices.size()), devices.data()));
  }
  // All work is done by now. Unlike ncclCommDestroy, ncclCommAbort waits for nothing.
  ~Clique() override {
    // NCCL restores the current device after an abort, which could make a context on device 0.
    const DeviceScope scope(first_device_);
    nccl().ncclGroupStart();
    for (ncclComm_t comm : comms_) nccl().ncclCommAbort(comm);
    nccl().ncclGroupEnd();
  }

  void reduce(const Plan& plan, std::span<const cudaStream_t> streams, int root) override {
    const Reduction stage = plan.reduction.partial(static_cast<uint32_t>(comms_.size()));
    for_each(plan, [&](size_t i, std::byte* data) {
      const NcclReduction how =
          partial_sums_.adapt(to_nccl(stage).value_or(NcclReduction{}), stage, comms_[i]);
      return nccl().ncclReduce(data, data, plan.bytes / plan.unit, how.type, how.op, root,
                               comms_[i], streams[i]);
    });
  }

  void broadcast(const Plan& plan, std::span<const cudaStream_t> streams, int root) override {
    for_each(plan, [&](size_t i, std::byte* data) {
      return nccl().ncclBroadcast(data, data, plan.bytes, ncclUint8, root, comms_[i], streams[i]);
    });
  }

 private:
  template <class Queue>
  void for_each(const Plan& plan, Queue queue) {
    nccl_group([&] {
      for (size_t i = 0; i < comms_.size(); ++i)
        TUTTI_CHECK_NCCL(queue(i, plan.whole.buffers[i].data));
    });
  }

  int first_device_;
  std::vector<ncclComm_t> comms_;
  PartialSums partial_sums_;
};

}  // namespace

bool can_load_nccl() try {
  nccl();
  return true;
} catch (const Error&) {
  return false;
}

std::unique_ptr<LocalNccl> LocalNccl::make(const std::vector<int>& devices, const Log& log) {
  try {
    auto clique = std::make_unique<Clique>(devices);
    log(LogLevel::info, "NCCL combines this rank's {} replicas", devices.size());
    return clique;
  } catch (const Error& error) {
    log(LogLevel::warn, "NCCL cannot combine this rank's replicas, so a kernel of tutti's does: {}",
        message_of(error));
    return nullptr;
  }
}

bool LocalNccl::can_reduce(const Reduction& reduction) { return to_nccl(reduction).has_value(); }

}  // namespace tutti::cuda
