#pragma once

#include <c10/core/Event.h>
#include <c10/util/Synchronized.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "comm_handle.h"
#include "operands.h"

namespace tutti::pytorch {

c10::Stream current_stream(c10::Device device);

// The c10d::Work of one PyTorch call, which may consist of several tutti calls.
class Request final : public c10d::Work {
 public:
  using Ptr = c10::intrusive_ptr<Request>;
  using Future = c10::intrusive_ptr<c10::ivalue::Future>;
  // Makes one tutti call. It must hold no tensor: `operands()` does that.
  using Step = std::function<tutti::Work(Communicator&, const tutti::Options&)>;
  struct Description {
    c10d::OpType type;
    const char* title;
    c10::Device device;
    Tensors inputs;  // For the profiler.
    Tensors outputs;
    milliseconds timeout = c10d::kUnsetTimeout;
    bool async = true;
    uint64_t sequence = 0;
    bool is_timed = false;
  };

  Request(std::shared_ptr<CommHandle> handle, int rank, Description description);
  ~Request() override;

  c10::Device device() const { return device_; }
  CommHandle& handle() const { return *handle_; }
  Operands& operands() { return operands_; }
  tutti::Options& options() { return options_; }
  void add(Step step) { steps_.push_back(std::move(step)); }
  // What the future holds, if not the outputs.
  void set_future_value(Tensors tensors) { future_value_ = std::move(tensors); }

  // After the last `add`, call one of the `start` methods. A host future completes when the call is
  // done. A device future completes at once, with an event on the stream.
  void start_collective();
  // For a lone send or receive on the host.
  void start_message(bool is_sending, int peer);
  // For a tutti call that is already made, outside the queue.
  void start_watching(tutti::Work work, CommHandle::Kind kind);
  // Completes once all `parts` have, which are on the host.
  void start_joining(std::vector<Ptr> parts);
  // `stream` must be the current one. With `may_block`, Ctrl-C can end the steps.
  void start_on_device(c10::Stream stream, Order order, bool may_block);
  // The last tutti call on a device.
  tutti::Work last() const { return works_.empty() ? tutti::Work() : works_.back(); }
  void set_source(int rank) { source_ = rank; }

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  Tensors result() override { return outputs_; }
  // Blocks this thread for CPU tensors, or if given a timeout. Otherwise blocks the current stream.
  bool wait(milliseconds timeout) override;
  void synchronize() override;
  void blockCurrentStream() override { synchronize(); }
  void abort() override { handle_->abort(); }
  Future getFuture() override;
  Future getFutureResult() override { return result_; }
  float getDuration() const override;
  uint64_t getSequencenumber() const override { return sequence_; }
  // Only later releases of torch have these two to override.
  bool hasFutureResult() const { return true; }                 // NOLINT(modernize-use-override)
  milliseconds getTimeout() const { return options_.timeout; }  // NOLINT(modernize-use-override)

  std::chrono::steady_clock::time_point start_time() const { return started_; }

 private:
  // Keeps a request, and so its tensors, alive for a call on a side stream.
  using Hold = c10::Synchronized<Ptr>;

  Ptr self() { return Ptr::reclaim_copy(this); }
  void hold_until_done(Order order);
  void complete(const std::exception_ptr& cause);
  void watch_messages(bool with_deadline);
  bool test() const;
  bool advance();
  [[noreturn]] void throw_not_done(milliseconds timeout) const;

  std::shared_ptr<CommHandle> handle_;
  const c10::Device device_;
  const bool is_async_;
  const bool is_timed_;
  const uint64_t sequence_;
  Tensors outputs_;
  Tensors future_value_;
  Operands operands_;
  tutti::Options options_;
  std::vector<Step> steps_;
  std::vector<tutti::Work> works_;  // Of a message, or on a device.
  std::vector<Ptr> parts_;
  int source_ = any_source;
  int peer_ = any_source;

  Future future_;
  Future result_;
  std::optional<c10::Event> begun_;  // Only if timed.
  std::optional<c10::Event> queued_;
  std::optional<c10::Stream> callers_stream_;
  std::weak_ptr<Hold> hold_;
  std::chrono::steady_clock::time_point started_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point ended_;

  // These publish nothing: the futures do.
  std::atomic<size_t> unfinished_parts_{0};
  std::atomic<bool> is_completing_{false};
  std::atomic<bool> has_deadline_{false};
  std::atomic<bool> is_observed_{false};  // The program has asked how the call ended.
  std::string refusal_;
};

}  // namespace tutti::pytorch
