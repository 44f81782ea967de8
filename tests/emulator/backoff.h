#pragma once

#include <algorithm>
#include <thread>

namespace tutti::emulator {

// Gives the core away after the `tries`-th poll in vain. What is awaited runs on these cores too.
inline void back_off(unsigned tries) {
  constexpr unsigned kYields = 8;
  if (tries < kYields)
    std::this_thread::yield();
  else
    std::this_thread::sleep_for(std::chrono::microseconds(std::min(tries - kYields + 1, 300U)));
}

}  // namespace tutti::emulator
