#include "cuda/p2p/outboxes.h"

namespace tutti::cuda {

Outboxes::Outboxes(const SetupContext& setup, std::span<std::byte* const> scratch, size_t bytes)
    : rank_(setup.host_comm.rank()),
      slot_bytes_(bytes / std::max<size_t>(scratch.size() - 1, 1) / 2 / 512 * 512) {
  const int ranks = setup.host_comm.size();
  Mapping pages = setup.share_segment(sizeof(CopyFifo) * ranks * ranks);
  setup.on_all_ranks([&] { fifos_.emplace(std::move(pages)); });
  const auto end_of = [&](int sender, int receiver) {
    std::byte* slots =
        scratch[sender] + 2 * slot_bytes_ * ((receiver - sender - 1 + ranks) % ranks);
    return CopyFifoEnd{fifos_->get() + ptrdiff_t{sender} * ranks + receiver,
                       {slots, slots + slot_bytes_}};
  };
  for (int peer = 0; peer < ranks; ++peer) {
    if (peer != rank_) peers_[peer] = {end_of(rank_, peer), end_of(peer, rank_)};
  }
  registration_.emplace(*setup.host_comm.health(), static_cast<WatchedWait&>(*this));
}

// In place, a chunk is sent before the one that overwrites it is received.
void Outboxes::alltoallv(const Call& call, std::span<const P2pOp> ops, const StreamOp& stream_op) {
  timeout_ = call.timeout;
  size_t longest = 1;  // An empty part has a chunk too, so that the ranks compare its count.
  for (const P2pOp& op : ops) longest = std::max(longest, op.peer == rank_ ? 0 : op.bytes);
  StreamMemOps mem_ops;
  for (size_t at = 0; at < longest; at += slot_bytes_) {
    const auto for_each_chunk = [&](bool sending, auto visit) {
      for (const P2pOp& op : ops) {
        if (op.sending != sending || op.peer == rank_ || (at > 0 && at >= op.bytes)) continue;
        CopyFifoPair& pair = peers_.at(op.peer);
        visit(sending ? pair.out : pair.in, op, Range::clip(op.bytes, at, slot_bytes_));
      }
    };
    for_each_chunk(true, [&](CopyFifoEnd& end, const P2pOp&, size_t) { end.begin_send(mem_ops); });
    mem_ops.queue(stream_op.stream);
    for_each_chunk(true, [&](CopyFifoEnd& end, const P2pOp& op, size_t bytes) {
      queue_copy(end.slot(), op.data + at, bytes, stream_op.stream);
      end.end_send(mem_ops, bytes, hash_of(op));
    });
    for_each_chunk(false, [&](CopyFifoEnd& end, const P2pOp& op, size_t) {
      end.begin_receive(mem_ops, hash_of(op));
    });
    mem_ops.queue(stream_op.stream);
    for_each_chunk(false, [&](CopyFifoEnd& end, const P2pOp& op, size_t bytes) {
      queue_copy(op.data + at, end.slot(), bytes, stream_op.stream);
      end.end_receive(mem_ops);
    });
  }
  has_unread_ = true;
  if (has_graphs_) {
    mem_ops.queue(stream_op.stream);
    await_readers(stream_op);
  }
  stream_op.signal_completion(mem_ops);
}

void Outboxes::await_readers(const StreamOp& stream_op) {
  has_graphs_ |= stream_op.is_captured();
  if (!has_unread_) return;
  StreamMemOps mem_ops;
  for (const auto& [peer, pair] : peers_) pair.out.await_reader(mem_ops);
  mem_ops.queue(stream_op.stream);
  has_unread_ = stream_op.is_captured();
}

void Outboxes::add_stalls(std::vector<Stall>& stalls) {
  for (const auto& [peer, pair] : peers_)
    pair.add_stalls({.peer = peer}, timeout_, timeout_, stalls);
}

void Outboxes::unblock() {
  for (const auto& [peer, pair] : peers_) pair.unblock();
}

}  // namespace tutti::cuda
