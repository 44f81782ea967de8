#pragma once

#include "collective/health/recorder.h"
#include "cuda/queue_context.h"

namespace tutti::cuda {

// Fetches the counts of the replays that kernels keep in device memory. Thread-safe.
class ReplayCounter {
 public:
  ReplayCounter(Recorder& recorder, const QueueContext& context)
      : recorder_(recorder), context_(context), status_(context.status(0)) {}

  void watch_if_captured(const StreamInfo& where, const ReplayCounts* on_device) {
    if (!where.is_captured()) return;
    const std::lock_guard lock(mutex_);
    device_ = where.device;
    fetched_.try_emplace(on_device);
  }

  // Adds what is new to the Recorder.
  void collect() {
    const std::lock_guard lock(mutex_);
    if (is_suspended_) return;
    for (auto& [on_device, fetched] : fetched_) {
      if (!fetch(on_device)) return;
      const ReplayCounts before = std::exchange(fetched, status_.fetched);
      recorder_.count_replays(fetched.calls - before.calls, fetched.bytes - before.bytes);
    }
  }

  // While suspended the memory is gone, and it comes back as zeros.
  void set_suspended(bool suspended) {
    collect();
    const std::lock_guard lock(mutex_);
    is_suspended_ = suspended;
    for (auto& entry : fetched_) entry.second = {};
  }

 private:
  // The copy may share a hardware queue with a stream that waits for another rank. Rather than wait
  // with it, leave the counts for next time.
  bool fetch(const ReplayCounts* on_device) {
    const DeviceScope scope(device_);
    const RelaxedCapture relaxed;
    const Stream& stream = context_.utility_stream(device_);
    if (cudaMemcpyAsync(&status_.fetched, on_device, sizeof(ReplayCounts), cudaMemcpyDefault,
                        stream.get()) != cudaSuccess)
      return false;
    for (const Countdown countdown(1s); !countdown.is_over(); std::this_thread::sleep_for(20us)) {
      if (const cudaError_t status = cudaStreamQuery(stream.get()); status != cudaErrorNotReady)
        return status == cudaSuccess;
    }
    return false;
  }

  Recorder& recorder_;
  const QueueContext& context_;
  Status& status_;
  std::mutex mutex_;
  int device_ = 0;
  bool is_suspended_ = false;
  std::map<const ReplayCounts*, ReplayCounts> fetched_;
};

}  // namespace tutti::cuda
