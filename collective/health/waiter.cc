#include "collective/health/waiter.h"

#include <thread>

#include "collective/health/diagnosis.h"

namespace tutti {

std::optional<Stall> Waiter::stall() {
  const Error* broken = broken_;
  return Stall{.sequence = call_.sequence,
               .peer = peer_,
               .mismatched = mismatched_,
               .timeout = call_.timeout,
               .broken = broken != nullptr ? message_of(*broken) : "",
               .in_flight = in_flight_,
               .looks = looks_,
               .missing = roll_ != nullptr ? roll_->missing() : std::vector<int>()};
}

void Waiter::stalled(int peer) {
  ExitHold::safe_point();
  health_.check();
  peer_ = peer;
  ++looks_;
  if (!std::exchange(attached_, true)) {
    clock_ = {};
    health_.attach(this);
  }
  // With a tenth to spare: the monitor's clock may have lost more than this thread's.
  if (clock_.look() > call_.timeout * 11 / 10 + health_.grace())
    health_.raise(unexplained_timeout(call_.sequence, peer));
}

void Waiter::report_mismatch(int peer) {
  peer_ = peer;
  mismatched_ = true;
  await_verdict(peer, unexplained_mismatch(call_.sequence, peer));
}

void Waiter::lose(int peer, const Error& cause) {
  peer_ = peer;
  broken_ = &cause_.emplace(cause);
  await_verdict(
      peer,
      {ErrorCode::peer_lost, fmt::format("lost rank {}: {}", peer, message_of(cause)), {peer}});
}

void Waiter::await_verdict(int peer, const Error& otherwise) {
  stalled(peer);
  health_.raise_alarm();
  for (RunningClock clock; clock.look() < health_.grace(); stalled(peer))
    std::this_thread::sleep_for(1ms);
  health_.raise(otherwise);
}

}  // namespace tutti
