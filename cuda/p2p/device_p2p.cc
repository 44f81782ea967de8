#include "cuda/p2p/device_p2p.h"

#include <algorithm>
#include <future>

#include "collective/poll.h"
#include "core/threads.h"
#include "cuda/launch_args.h"
#include "cuda/setup/route_choice.h"

namespace tutti::cuda {
namespace {

// How long a thread holds back for a peer on its GPU (see same_gpu_threads.h). That peer may first
// need something else of this rank, as when a receive is posted ahead.
constexpr milliseconds kWaitForSameGpuThread = 100ms;

}  // namespace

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
    const bool by_kernel = found != connections_.end() && found->second->is_by_kernel();
    if (by_kernel && found->second->device() != where.device) {
      throw_invalid(
          "the buffer is on GPU {}, but this rank reaches rank {} from GPU {}: use a communicator "
          "for each GPU",
          where.device, op.peer, found->second->device());
    }
  }
}

void DeviceP2p::connect(const StreamInfo& where, std::span<const P2pOp> ops, milliseconds timeout,
                        P2pConnection::PeerAccess peer_access) {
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
      const RelaxedCapture relaxed;
      return std::make_unique<P2pConnection>(
          host_comm_, host_p2p_, peer, context_.utility_stream(device),
          has_room ? peer_access : P2pConnection::PeerAccess::none, timeout);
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
}

void DeviceP2p::enqueue(const Exchange& exchange, int device, milliseconds timeout,
                        const StreamOp& stream_op) {
  const std::span<const P2pOp> ops = exchange.ops;
  split_by_direction(ops, stream_op);
  replayed_.queue_task(timeout, stream_op);
  for (const CopyCursor& cursor : cursors_) {
    if (!cursor.replayed) connections_.at(cursor.peer)->note_timeout(cursor.sending, timeout);
  }
  for_each_own_pair(ops, [&](const P2pOp& send, const P2pOp& receive) {
    if (!builder_.add_own(send, receive))
      queue_copy(receive.data, send.data, send.bytes, stream_op.stream);
  });
  // The kernel and each copy FIFO get a stream, so that none holds up another. An alltoallv stays
  // on one: all ranks queue its chunks in the same order, and in place it depends on that order.
  for (size_t i = builder_.empty() ? 1 : 0;
       i < cursors_.size() && exchange.kind == ExchangeKind::messages; ++i) {
    CopyCursor& cursor = cursors_[i];
    const RelaxedCapture relaxed;
    cursor.stream =
        streams_.try_emplace({device, cursor.peer, cursor.sending, stream_op.is_captured()}, device)
            .first->second.get();
    context_.order({device, stream_op.stream}, {device, cursor.stream});
  }
  const Call call{.timeout = timeout};
  const bool kernel_is_last = !builder_.empty() && cursors_.empty();
  if (!builder_.empty())
    builder_.launch(make_context(call, kernel_is_last ? stream_op : stream_op.without_completion()),
                    stream_op.stream);
  try {
    Waiter waiter(*host_comm_.health(), call);
    queue_round_robin(exchange, waiter);
    if (const auto late = stream_op.is_captured() ? std::nullopt : builder_.find_late_peer()) {
      for (const Countdown countdown(kWaitForSameGpuThread);
           builder_.find_late_peer() && !countdown.is_over();)
        sleep_between_polls(waiter.pause(*late));
    }
  } catch (...) {
    // No rethrow: the completion ID must still be written behind what is queued.
    host_comm_.health()->fail(current_error());
  }
  for (const CopyCursor& cursor : cursors_) {
    StreamMemOps mem_ops;
    if (cursor.replayed && cursor.sending) cursor.replayed->await_reader(mem_ops);
    mem_ops.queue(cursor.stream);
    context_.order({device, cursor.stream}, {device, stream_op.stream});
  }
  if (!kernel_is_last) stream_op.signal_completion();
}

void DeviceP2p::log_dispatches(DispatchLog& log, const Call& call) const {
  if (!builder_.empty()) log.add(call, {name(builder_.route()), "", "sendrecv", builder_.blocks()});
  const auto has_fifo = [&](bool is_proxied) {
    return std::any_of(cursors_.begin(), cursors_.end(), [&](const CopyCursor& cursor) {
      return (cursor.replayed || connections_.at(cursor.peer)->is_proxied()) == is_proxied;
    });
  };
  if (has_fifo(false)) log.add(call, {name(RouteKind::shared_gpu), "copies"});
  if (has_fifo(true)) log.add(call, {name(RouteKind::staged), "copies"});
  if (builder_.empty() && cursors_.empty()) log.add(call, {kLocalRoute});
}

// Each direction, to or from one peer, goes into the kernel's arguments or gets a CopyCursor.
void DeviceP2p::split_by_direction(std::span<const P2pOp> ops, const StreamOp& stream_op) {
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
      if (P2pConnection& connection = *connections_.at(peer); connection.is_by_kernel()) {
        builder_.add_direction(connection, ops.subspan(i));
        continue;
      }
      cursors_.push_back({peer, sending, i, 0, stream_op.stream});
      if (!stream_op.is_captured()) continue;
      uint64_t chunks = 0;
      for (const P2pOp& op : ops) {
        if (goes_this_way(op))
          chunks += std::max<size_t>(divide_up(op.bytes, CopyFifo::kSlotBytes), 1);
      }
      cursors_.back().replayed = replayed_.add(peer, sending, chunks);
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
  const Countdown countdown(kWaitForSameGpuThread);
  while (!std::all_of(cursors_.begin(), cursors_.end(), is_done)) {
    for (CopyCursor& cursor : cursors_) {
      if (is_done(cursor)) continue;
      const auto is_matched = [&] {
        return cursor.replayed || connections_.at(cursor.peer)->is_matched(cursor.sending, 1);
      };
      while (exchange.kind == ExchangeKind::alltoallv && !is_matched()) pause(cursor);
      if (!is_matched() && !countdown.is_over()) {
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
  P2pConnection& connection = *connections_.at(cursor.peer);
  (cursor.replayed ? *cursor.replayed : connection.copy_fifo(cursor.sending))
      .queue_chunk(cursor.sending, op.data + cursor.at, bytes, hash_of(op), cursor.stream);
  if (!cursor.replayed) connection.count_chunks(cursor.sending, 1);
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
          if (connection->progress()) backoff.reset();
          busy |= connection->has_pending_send();
        }
      }
      sleep_between_polls(backoff.next());
    }
  } catch (...) {
    host_comm_.health()->fail(current_error());
  }
  // After a failure, the streams are released only once no send is open.
  const std::lock_guard lock(mutex_);
  for (const auto& [peer, connection] : connections_) {
    if (connection->is_proxied()) connection->finish_send();
  }
}

}  // namespace tutti::cuda
