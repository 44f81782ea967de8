#include "collective/health/waiter.h"

#include <thread>

#include "collective/health/verdict.h"
#include "core/error.h"

namespace tutti {

std::optional<Stall> Waiter::stall() {
  return Stall{call_.sequence, 0, peer_, disputed_, call_.timeout, broken_};
}

void Waiter::stalled(int peer) {
  ExitHold::safe_point();
  health_.check();
  peer_ = peer;
  if (!std::exchange(attached_, true)) {
    deadline_ = Clock::now() + call_.timeout;
    overdue_ = false;
    health_.attach(this);
  }
  if (Clock::now() < deadline_) return;
  // The grace starts now: this process may have been stopped, and its monitor with it.
  if (std::exchange(overdue_, true)) health_.raise(unexplained_timeout(call_.sequence, peer));
  deadline_ = Clock::now() + kGrace;
}

void Waiter::dispute(int peer) {
  disputed_ = true;
  await_verdict(peer, unexplained_mismatch(call_.sequence, peer));
}

void Waiter::lose(int peer, const Error& cause) {
  peer_ = peer;
  broken_ = true;
  await_verdict(
      peer,
      {ErrorCode::peer_lost, fmt::format("lost rank {}: {}", peer, message_of(cause)), {peer}});
}

void Waiter::await_verdict(int peer, const Error& otherwise) {
  stalled(peer);
  health_.raise_alarm();
  for (const Deadline end = Clock::now() + 2s; !health_.failed() && Clock::now() < end;) {
    std::this_thread::sleep_for(1ms);
  }
  health_.raise(otherwise);
}

}  // namespace tutti
