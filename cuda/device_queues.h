#pragma once

#include "cuda/device_queue.h"

namespace tutti::cuda {

// A communicator's queues. Those of messages are made on first use.
class DeviceQueues {
 public:
  // `device` must be current.
  DeviceQueues(HostComm& host_comm, int device)
      : host_comm_(host_comm),
        context_(std::make_shared<QueueContext>(host_comm, device, 1 + 2 * host_comm.size())),
        by_index_(1 + 2 * host_comm.size()),
        of_collectives_(at(0)) {}
  DeviceQueues(const DeviceQueues&) = delete;
  DeviceQueues& operator=(const DeviceQueues&) = delete;
  ~DeviceQueues() {
    for (DeviceQueue* queue : all_) queue->retire();
    context_->retire();
  }

  QueueContext& context() const { return *context_; }
  DeviceQueue& of_collectives() const { return of_collectives_; }
  DeviceQueue& of_messages(int peer, bool sending) { return at(1 + 2 * peer + (sending ? 1 : 0)); }
  std::span<DeviceQueue* const> all() const { return all_; }

  // As for a DeviceQueue. From any thread.
  bool drain() {
    std::unique_lock lock(mutex_);
    const std::vector<DeviceQueue*> queues = all_;
    lock.unlock();
    bool is_drained = true;
    for (DeviceQueue* queue : queues) is_drained &= queue->drain();
    return is_drained;
  }

 private:
  DeviceQueue& at(size_t index) {
    if (!by_index_[index]) {
      by_index_[index] = std::make_shared<DeviceQueue>(host_comm_, context_, index);
      const std::lock_guard lock(mutex_);
      all_.push_back(by_index_[index].get());
    }
    return *by_index_[index];
  }

  HostComm& host_comm_;
  std::shared_ptr<QueueContext> context_;
  std::vector<std::shared_ptr<DeviceQueue>> by_index_;
  std::mutex mutex_;  // Between additions to `all_` and other threads.
  std::vector<DeviceQueue*> all_;
  DeviceQueue& of_collectives_;
};

}  // namespace tutti::cuda
