#pragma once

#include <mutex>

namespace tutti {

// A mutex to hold around calls into UCX.
//
// At the very end of exit(), UCX's destructors run, whatever the program's other threads are doing.
// Just before that, the exiting thread waits for each holder of such a mutex. Any other thread that
// locks one afterwards sleeps until the process ends.
class UcxMutex {
 public:
  UcxMutex();
  UcxMutex(const UcxMutex&) = delete;
  UcxMutex& operator=(const UcxMutex&) = delete;
  ~UcxMutex();

  void lock();
  bool try_lock();
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace tutti
