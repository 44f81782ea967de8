#pragma once

#include <functional>
#include <variant>

#include "rank.h"

namespace tutti::nccl {

struct Message {
  Buffer buffer;
  int peer;
  bool sending;
};

struct Task {
  std::shared_ptr<Rank> rank;
  std::variant<std::function<void()>, Message> what;
  cudaStream_t stream = nullptr;
  bool on_device = false;
};

// Runs the task now, or at the end of this thread's open group.
void submit(Task task);

}  // namespace tutti::nccl
