#include "cuda/p2p/replayed_messages.h"

#include <list>

#include "cuda/p2p/tags.h"

namespace tutti::cuda {

CopyFifoEnd ReplayedMessages::add(int peer, bool sending, uint64_t chunks) {
  const RelaxedCapture relaxed;
  ProxyFifo& pinned = *fifos_[{peer, sending}];
  directions_.push_back({&pinned, peer, sending, chunks});
  return pinned.stream_end();
}

void ReplayedMessages::queue_task(milliseconds timeout, const StreamOp& stream_op) {
  if (directions_.empty()) return;
  StreamFlag& is_reset = directions_[0].pinned->is_reset;
  stream_op.add_replay_task([this, timeout, &is_reset,
                             directions = std::exchange(directions_, {})](ReplayProxy& proxy) {
    for (const ProxiedDirection& direction : directions) direction.pinned->fifo = {};
    const auto start = [&] { std::atomic_ref(is_reset.value).store(1, std::memory_order_release); };
    bool has_started = false;
    const bool has_worked = proxy.attempt([&] {
      has_started = true;
      start();
      forward(directions, timeout);
    });
    if (has_worked) return;
    // The stream's receives get NaN.
    for (const ProxiedDirection& direction : directions) {
      for (ProxyFifo::Slot& slot : direction.pinned->slots)
        std::memset(slot.data, 0xff, direction.sending ? 0 : sizeof slot.data);
    }
    for (const ProxiedDirection& direction : directions) {
      CopyFifo& fifo = direction.pinned->fifo;
      direction.sending ? fifo.release_sender() : fifo.release_receiver();
    }
    if (!has_started) start();
  });
  StreamMemOps().take(is_reset).queue(stream_op.stream);
}

void ReplayedMessages::forward(std::span<const ProxiedDirection> directions,
                               milliseconds timeout) const {
  std::list<Proxy> proxies;
  for (const auto& [pinned, peer, sending, chunks] : directions)
    proxies.emplace_back(host_p2p_, *pinned, peer, sending, kReplayedProxyTag);
  try {
    Backoff backoff(health_.oversubscribed());
    for (bool is_open = true; is_open; sleep_between_polls(backoff.next() / 4)) {
      health_.check();
      is_open = false;
      for (auto direction = directions.begin(); Proxy & proxy : proxies) {
        if (proxy.moved() == (direction++)->chunks) continue;
        is_open = true;
        if (proxy.progress(timeout)) backoff.reset();
      }
    }
  } catch (...) {
    health_.raise(current_error());  // Before the proxies wait for their open messages.
  }
}

}  // namespace tutti::cuda
