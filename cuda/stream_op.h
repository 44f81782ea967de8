#pragma once

#include "cuda/graphs/replay_proxy.h"

namespace tutti::cuda {

// The stream that a call is queued on, and how the call signals its completion to the host.
struct StreamOp {
  cudaStream_t stream;
  Status* status;
  uint64_t completion_id;  // For `status->done`, after the call's last step. 0: write nothing.

  // In a capture, whose replays signal no completion:
  unsigned long long capture_id = 0;
  ReplayProxy* proxy = nullptr;  // Null for a call that is one kernel.
  ReplayCounts replay{};         // What that kernel counts.

  bool is_captured() const { return capture_id != 0; }
  // For any step of a call but the last.
  StreamOp without_completion() const { return {stream, status, 0, capture_id, proxy}; }
  // For a call whose last step is not a kernel, which would write the ID itself.
  void signal_completion(StreamMemOps& mem_ops) const {
    if (completion_id != 0) mem_ops.write(status->done, completion_id);
    mem_ops.queue(stream);
  }
  void signal_completion() const {
    StreamMemOps mem_ops;
    signal_completion(mem_ops);
  }
  void add_replay_task(ReplayProxy::Task task,
                       std::initializer_list<uint64_t*> cleared = {}) const {
    proxy->add_task(stream, capture_id, std::move(task), cleared);
  }
};

}  // namespace tutti::cuda
