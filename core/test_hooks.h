#pragma once

// Lets tests simulate machines and faults that they do not have. The few files that include this
// are compiled twice (see cmake/library.cmake). In the library the hooks are constants, so the
// compiler drops the code behind them.

#include "core/thresholds.h"

#ifndef TUTTI_TEST_HOOKS
#error "List this file in cmake/library.cmake among those that use test hooks."
#endif

namespace tutti {

struct TestHooks {
  Thresholds thresholds;
  int (*host_of)(int rank) = nullptr;  // Spreads the ranks over simulated hosts.
  // Gives what to use in place of a function of a loaded library.
  void* (*interpose)(const char* name, void* function) = nullptr;
  bool replicas_on_distinct_gpus = false;
  bool gpus_share_queues = false;  // As virtual GPUs in one real context do.
  bool lose_peer_writes = false;
  bool lacks_pinned_memory = false;
  int peer_slowdown = 1;  // Multiplies the time of `peer` in its trial against `pinned`.
};

#if TUTTI_TEST_HOOKS
inline TestHooks test_hooks;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)
#else
inline constexpr TestHooks test_hooks;
#endif

}  // namespace tutti
