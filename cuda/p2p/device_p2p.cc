#include "cuda/p2p/device_p2p.h"

#include <algorithm>
#include <future>

#include "collective/poll.h"
#include "core/threads.h"
#include "cuda/launch_args.h"
#include "cuda/setup/route_choice.h"

namespace tutti::cuda {

void DeviceP2p::stop() {
  stopping_ = true;
  if (proxy_thread_.joinable()) proxy_thread_.join();
}

// Calls `visit(send, receive)` for this rank's messages to itself, in order.
template <class Visit>
void DeviceP2p::for_each_own_pair(std::span<const P2pOp> ops, Visit visit) const {
  const auto next = [&](auto from, bool sending) {
    return std::find_if(from, ops.end(), [&](const P2pOp& op) {
      return op.peer == host_comm_.rank() && op.sending == sending;
    });
  };
  auto send = next(ops.begin(), true);
  auto receive = next(ops.begin(), false);
  for (; send != ops.end() && receive != ops.end();
       send = next(send + 1, true), receive = next(receive + 1, false)) {
    if (send->bytes != receive->bytes || send->type != receive->type || send->tag != receive->tag)
      break;
    visit(*send, *receive);
  }
  if (send != ops.end() || receive != ops.end()) {
    throw_invalid(
        "peer is this rank itself: on the device, such a send needs its receive in the same "
        "exchange, with the same count, type and tag");
  }
}

void DeviceP2p::queue_own_messages(std::span<const P2pOp> ops, cudaStream_t stream) const {
  for_each_own_pair(ops, [&](const P2pOp& send, const P2pOp& receive) {
    queue_copy(receive.data, send.data, send.bytes, stream);
  });
}

void DeviceP2p::validate(const StreamInfo& where, std::span<const P2pOp> ops,
                         ExchangeKind kind) const {
  for_each_own_pair(ops, [](const P2pOp&, const P2pOp&) {});
  // Any of these may go by kernel.
  const size_t local = std::count_if(
      ops.begin(), ops.end(), [&](const P2pOp& op) { return host_comm_.shares_host(op.peer); });
  if (local > kMaxMessages && kind == ExchangeKind::messages)
    throw_invalid("the exchange has {} messages within this host; on the device, the most is {}",
                  local, kMaxMessages);
  for (const P2pOp& op : ops) {
    if (op.peer == host_comm_.rank()) continue;
    const auto found = connections_.find(op.peer);
    const bool is_new = found == connections_.end();
    const bool by_kernel = !is_new && found->second->direction();
    if (where.is_captured() && !by_kernel) {
      fail(ErrorCode::unsupported, "a message to or from rank {} cannot be captured in a graph: {}",
           op.peer,
           is_new ? "the first sets up the pair, so make one before the capture"
                  : "that needs ranks whose kernels run at the same time, as on the peer route");
    }
    if (by_kernel && found->second->device() != where.device) {
      throw_invalid(
          "the buffer is on GPU {}, but this rank reaches rank {} from GPU {}: use a communicator "
          "for each GPU",
          where.device, op.peer, found->second->device());
    }
  }
}

void DeviceP2p::connect(const StreamInfo& where, std::span<const P2pOp> ops, milliseconds timeout) {
  const int device = where.device;
  // A thread for each new peer: peers may connect in any order, and one may only do so after its
  // handshake with a third rank.
  std::map<int, std::future<std::unique_ptr<P2pConnection>>> handshakes;
  for (const P2pOp& op : ops) {
    if (op.peer == host_comm_.rank() || connections_.contains(op.peer) ||
        handshakes.contains(op.peer))
      continue;
    const auto on_this_host = [&](const auto& entry) {
      return host_comm_.shares_host(entry.first);
    };
    const size_t pages = std::count_if(connections_.begin(), connections_.end(), on_this_host) +
                         std::count_if(handshakes.begin(), handshakes.end(), on_this_host);
    const bool has_room =
        (pages + 1) * Budget::kPage <= Budget(host_comm_.settings().max_scratch_bytes).p2p;
    const BlockedSignals blocked;
    handshakes[op.peer] = std::async(std::launch::async, [=, this, peer = op.peer] {
      const DeviceScope scope(device);
      return std::make_unique<P2pConnection>(host_comm_, host_p2p_, peer, device, has_room,
                                             timeout);
    });
  }
  for (auto& [peer, handshake] : handshakes) {
    while (handshake.wait_for(20ms) != std::future_status::ready) WaitHook::run();
    std::unique_ptr<P2pConnection> connection = handshake.get();
    if (connection->is_proxied() && !proxy_thread_.joinable())
      proxy_thread_ = start_thread("tutti-proxy", [this] { run_proxies(); });
    const std::lock_guard lock(mutex_);
    connections_[peer] = std::move(connection);
  }
  const milliseconds longest = queue_.note_message_timeout(where, timeout);
  for (const P2pOp& op : ops) {
    if (op.peer != host_comm_.rank()) connections_.at(op.peer)->set_timeout(longest);
  }
}

void DeviceP2p::enqueue(const Exchange& exchange, int device, milliseconds timeout,
                        const StreamOp& stream_op) {
  const std::span<const P2pOp> ops = exchange.ops;
  split_by_direction(ops, stream_op.stream);
  for_each_own_pair(ops, [&](const P2pOp& send, const P2pOp& receive) {
    if (!builder_.add_own(send, receive))
      queue_copy(receive.data, send.data, send.bytes, stream_op.stream);
  });
  // The kernel and each copy FIFO get a stream, so that none holds up another. An alltoallv stays
  // on one: all ranks queue its chunks in the same order, and in place it depends on that order.
  for (size_t i = builder_.empty() ? 1 : 0;
       i < cursors_.size() && exchange.kind == ExchangeKind::messages; ++i) {
    cursors_[i].stream = streams_.try_emplace({device, i}, device).first->second.get();
    queue_.order({device, stream_op.stream}, {device, cursors_[i].stream});
  }
  const Call call{.timeout = timeout};
  const bool kernel_is_last = !builder_.empty() && cursors_.empty();
  if (!builder_.empty())
    builder_.launch(make_context(call, kernel_is_last ? stream_op : stream_op.without_completion()),
                    stream_op.stream);
  try {
    Waiter waiter(*host_comm_.health(), call);
    queue_round_robin(exchange, waiter);
    while (const auto late_peer = stream_op.is_captured ? std::nullopt : builder_.find_late_peer())
      sleep_between_polls(waiter.pause(*late_peer));
  } catch (...) {
    // No rethrow: the completion ID must still be written behind what is queued.
    host_comm_.health()->fail(current_error());
  }
  for (const CopyCursor& cursor : cursors_)
    queue_.order({device, cursor.stream}, {device, stream_op.stream});
  if (!kernel_is_last) stream_op.signal_completion();
}

void DeviceP2p::log_dispatches(DispatchLog& log, const Call& call) const {
  if (!builder_.empty()) log.add(call, {name(RouteKind::peer), "", "sendrecv", builder_.blocks()});
  const auto has_fifo = [&](bool is_proxied) {
    return std::any_of(cursors_.begin(), cursors_.end(), [&](const CopyCursor& cursor) {
      return connections_.at(cursor.peer)->is_proxied() == is_proxied;
    });
  };
  if (has_fifo(false)) log.add(call, {name(RouteKind::shared_gpu), "copies"});
  if (has_fifo(true)) log.add(call, {name(RouteKind::staged), "copies"});
  if (builder_.empty() && cursors_.empty()) log.add(call, {kLocalRoute});
}

// Each direction, to or from one peer, goes into the kernel's arguments or gets a CopyCursor.
void DeviceP2p::split_by_direction(std::span<const P2pOp> ops, cudaStream_t stream) {
  cursors_.clear();
  builder_.clear();
  for (const bool sending : {true, false}) {
    for (size_t i = 0; i < ops.size(); ++i) {
      const int peer = ops[i].peer;
      const auto goes_this_way = [&](const P2pOp& other) {
        return other.peer == peer && other.sending == sending;
      };
      if (ops[i].sending != sending || peer == host_comm_.rank() ||
          std::any_of(ops.begin(), ops.begin() + static_cast<ptrdiff_t>(i), goes_this_way))
        continue;
      if (P2pConnection& connection = *connections_.at(peer); connection.direction())
        builder_.add_direction(connection, ops.subspan(i));
      else
        cursors_.push_back({peer, sending, i, 0, stream});
    }
  }
}

// Queues a chunk of each copy FIFO in turn, sends first, because streams that share a hardware
// queue run in the order of queueing.
void DeviceP2p::queue_round_robin(const Exchange& exchange, Waiter& waiter) {
  const std::span<const P2pOp> ops = exchange.ops;
  const auto is_done = [&](const CopyCursor& cursor) { return cursor.op == ops.size(); };
  const auto pause = [&](const CopyCursor& cursor) {
    sleep_between_polls(waiter.pause(cursor.peer));
  };
  while (!std::all_of(cursors_.begin(), cursors_.end(), is_done)) {
    for (CopyCursor& cursor : cursors_) {
      if (is_done(cursor)) continue;
      const P2pConnection& connection = *connections_.at(cursor.peer);
      while (exchange.kind == ExchangeKind::alltoallv && !connection.is_matched(cursor.sending, 1))
        pause(cursor);
      if (!connection.is_matched(cursor.sending, 1)) {
        pause(cursor);
        continue;
      }
      queue_chunk(ops, cursor);
      waiter.progressed();
    }
  }
}

void DeviceP2p::queue_chunk(std::span<const P2pOp> ops, CopyCursor& cursor) {
  const P2pOp& op = ops[cursor.op];
  const size_t bytes = Range::clip(op.bytes, cursor.at, CopyFifo::kSlotBytes);
  connections_.at(cursor.peer)
      ->queue_chunk(cursor.sending, op.data + cursor.at, bytes, hash_of(op), cursor.stream);
  cursor.at += bytes;
  if (cursor.at < op.bytes) return;
  cursor.at = 0;
  do {
    ++cursor.op;
  } while (cursor.op < ops.size() &&
           (ops[cursor.op].peer != cursor.peer || ops[cursor.op].sending != cursor.sending));
}

// Like the progress thread, it makes no CUDA call.
void DeviceP2p::run_proxies() {
  Backoff backoff(true);
  try {
    for (bool busy = true; busy && !host_comm_.health()->failed();) {
      busy = !stopping_;
      {
        const std::lock_guard lock(mutex_);
        for (const auto& [peer, connection] : connections_) {
          if (!connection->is_proxied()) continue;
          if (connection->proxy().progress()) backoff.reset();
          busy |= connection->proxy().has_pending_send();
        }
      }
      sleep_between_polls(backoff.next());
    }
  } catch (...) {
    host_comm_.health()->fail(current_error());
  }
}

}  // namespace tutti::cuda
