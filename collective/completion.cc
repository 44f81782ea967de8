#include "collective/completion.h"

namespace tutti {
void Completion::await(uint64_t completion_id) {
  Backoff backoff(health_->oversubscribed());
  while (!reached(completion_id)) {
    const microseconds time = backoff.next();
    if (time == 0us) continue;
    ExitHold::safe_point();
    WaitHook::run();
    sleep_on(completion_id, time);
  }
}

}  // namespace tutti
