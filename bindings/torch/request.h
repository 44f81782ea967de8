#pragma once

#include <c10/core/Event.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm_handle.h"
#include "operands.h"

namespace tutti::pytorch {

c10::Stream current_stream(c10::Device device);

// The c10d::Work of one PyTorch call, which may consist of several tutti calls.
class Request final : public c10d::Work {
 public:
  Request(std::shared_ptr<CommHandle> handle, int rank, c10d::OpType type, const char* title,
          c10::Device device, Tensors outputs);

  c10::Device device() const { return device_; }
  Operands& operands() { return operands_; }
  void add(tutti::Work work) { works_.push_back(std::move(work)); }
  // Makes this request complete no sooner than `other`.
  void include(const c10::intrusive_ptr<Request>& other);
  tutti::Work last() const { return works_.empty() ? tutti::Work() : works_.back(); }
  void set_source(int rank) { source_ = rank; }

  // Call one of these after the last `add`. A host future completes when the call is done. A device
  // future completes at once, with an event on `stream`, which must be the current stream.
  void start_on_host(bool wait_here);
  void start_on_device(c10::Stream stream, bool hold_tensors);
  // Call instead of a start after an error. Keeps the tensors alive until the queued calls finish.
  void abandon();
  // Whether this thread is running a host future's callbacks. A call made there must be
  // synchronous: waiting for its future on tutti's only callback thread would deadlock.
  static bool is_in_callback();

  bool isCompleted() override;
  int sourceRank() const override;
  Tensors result() override { return outputs_; }
  // Blocks this thread for CPU tensors, or if given a timeout. Otherwise blocks the current stream.
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  void abort() override { handle_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }

 private:
  bool test() const;
  void await(std::chrono::milliseconds timeout);
  void resolve(const Error* error);

  std::shared_ptr<CommHandle> handle_;
  c10::Device device_;
  Tensors outputs_;
  Operands operands_;
  std::vector<tutti::Work> works_;
  std::vector<c10::intrusive_ptr<Request>> included_;
  int source_ = any_source;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::optional<c10::Event> queued_;
  std::atomic<size_t> unfinished_{0};
  std::once_flag resolved_;
};

}  // namespace tutti::pytorch
