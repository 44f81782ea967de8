#pragma once

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "link.h"
#include "operands.h"

namespace tutti::pytorch {

c10::Stream current_stream(c10::Device device);

// What PyTorch gets for one call, which may be several of tutti's.
class Request final : public c10d::Work {
 public:
  Request(std::shared_ptr<Link> link, int rank, c10d::OpType type, const char* title,
          c10::Device device, Tensors outputs);

  c10::Device device() const { return device_; }
  Operands& operands() { return operands_; }
  void add(tutti::Work work) { works_.push_back(std::move(work)); }
  // Makes this one end no sooner than `other`.
  void include(const c10::intrusive_ptr<Request>& other);
  tutti::Work last() const { return works_.empty() ? tutti::Work() : works_.back(); }
  void set_source(int rank) { source_ = rank; }

  // After the last `add`. The host's future completes when the call is done, and the device's now,
  // on the current stream, which is the call's.
  void start_on_host(bool wait_here);
  void start_on_device(c10::Stream stream, bool hold_tensors);
  // In place of a start: keeps the tensors for what is already queued.
  void abandon();
  // Whether this thread is running the callbacks of a host future, which then cannot wait for it.
  static bool is_in_callback();

  bool isCompleted() override;
  int sourceRank() const override;
  Tensors result() override { return outputs_; }
  // Holds this thread for host tensors, or if given a timeout. Otherwise only the current stream.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  void abort() override { link_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  bool test() const;
  void await(std::chrono::milliseconds timeout);
  void settle(const Error* error);

  std::shared_ptr<Link> link_;
  c10::Device device_;
  Tensors outputs_;
  Operands operands_;
  std::vector<tutti::Work> works_;
  std::vector<c10::intrusive_ptr<Request>> included_;
  int source_ = any_source;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::optional<c10::Event> queued_;
  std::atomic<size_t> open_{0};
  std::once_flag settled_;
};

}  // namespace tutti::pytorch
