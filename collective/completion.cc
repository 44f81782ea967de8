#include "collective/completion.h"

#include "core/error.h"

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

void Completion::check() const {
  health_->check_thoroughly();
  if (was_cancelled())
    fail(ErrorCode::aborted, "the communicator was closed before a send matched this receive");
}

}  // namespace tutti
