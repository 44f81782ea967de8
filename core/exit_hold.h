#pragma once

#include <atomic>

namespace tutti {

// Keeps one communicator's background threads off the program's memory while exit() destroys it.
//
// At exit(), calls in flight get a moment to finish. Then their threads stop at the next safe
// point. An atexit handler or a static destructor that uses the communicator resumes the threads,
// until that handler returns.
class ExitHold {
 public:
  // Call before a background thread first touches the program's memory or runs its code.
  static void install();

  // Work that has been handed to a background thread, which may not have begun it.
  class Pending {
   public:
    Pending();
    Pending(const Pending&) = delete;
    Pending& operator=(const Pending&) = delete;
    ~Pending();
  };

  // Call whenever the program uses the communicator. On the thread that is inside exit(), this
  // resumes the communicator's threads; on any other thread it does nothing.
  void lift() const {
    if (holds_.load(std::memory_order_relaxed) != 0) lift_during_exit();
  }
  bool is_held() const;

  // Marks this thread as working on the program's memory.
  class Scope {
   public:
    explicit Scope(const ExitHold& hold);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };
  // Blocks while the hold applies. Call where a thread is about to sleep, with no lock held. Does
  // nothing outside a Scope.
  static void safe_point();

 private:
  static void hold_all();
  void lift_during_exit() const;

  static inline std::atomic<unsigned> holds_{0};  // How often exit() has called `hold_all`.
  mutable std::atomic<unsigned> lifted_{0};       // The value of `holds_` at the last lift.
};

}  // namespace tutti
