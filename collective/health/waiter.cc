#include "collective/health/waiter.h"

#include <thread>

#include "collective/health/diagnosis.h"

namespace tutti {

std::optional<Stall> Waiter::stall() {
  const Error* connection_error = connection_error_;
  return Stall{.sequence = call_.sequence,
               .peer = peer_,
               .mismatched = mismatched_,
               .timeout = call_.timeout,
               .connection_error = connection_error != nullptr ? message_of(*connection_error) : "",
               .in_flight = in_flight_,
               .polls = polls_,
               .missing = roll_ != nullptr ? roll_->missing() : std::vector<int>()};
}

void Waiter::stalled(int peer) {
  ExitHold::safe_point();
  WaitHook::run();
  health_.check();
  peer_ = peer;
  ++polls_;
  if (!std::exchange(attached_, true)) {
    clock_ = {};
    health_.attach(this);
  }
  // The fallback deadline. The extra tenth lets the monitor, whose clock may have counted less
  // running time than this thread's, reach its deadline first.
  if (clock_.elapsed() > call_.timeout * 11 / 10 + health_.grace())
    health_.raise(unexplained_timeout(call_.sequence, peer));
}

void Waiter::report_mismatch(int peer) {
  peer_ = peer;
  mismatched_ = true;
  await_diagnosis(peer, unexplained_mismatch(call_.sequence, peer));
}

void Waiter::lose(int peer, const Error& cause) {
  peer_ = peer;
  connection_error_ = &cause_.emplace(cause);
  await_diagnosis(
      peer,
      {ErrorCode::peer_lost, fmt::format("lost rank {}: {}", peer, message_of(cause)), {peer}});
}

// `stalled` throws as soon as the monitor fails the group. After the grace period, `fallback` is
// thrown instead.
void Waiter::await_diagnosis(int peer, const Error& fallback) {
  stalled(peer);
  health_.wake_monitor();
  for (RunningClock clock; clock.elapsed() < health_.grace(); stalled(peer))
    std::this_thread::sleep_for(1ms);
  health_.raise(fallback);
}

}  // namespace tutti
