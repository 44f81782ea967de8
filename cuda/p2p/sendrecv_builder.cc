#include "cuda/p2p/sendrecv_builder.h"

#include <algorithm>

#include "cuda/same_gpu_threads.h"

namespace tutti::cuda {

void SendRecvBuilder::clear() {
  args_.direction_count = 0;
  args_.writes_remotely = false;
  args_.own_bytes = 0;
  count_ = 0;
  blocks_ = 1;
}

void SendRecvBuilder::add_direction(P2pConnection& connection, std::span<const P2pOp> ops) {
  const P2pOp& first = ops[0];
  Direction direction = connection.direction(first.sending);
  direction.first = count_;
  PeerWork work{&connection, first.peer, 0};
  for (const P2pOp& op : ops) {
    if (op.peer != first.peer || op.sending != first.sending) continue;
    messages_.at(count_++) = {op.data, op.bytes, hash_of(op), is_float(op.type)};
    const size_t each = direction.channel_bytes_for(op.bytes);
    work.chunks += std::max<size_t>(divide_up(std::min(op.bytes, each), direction.slot_bytes), 1);
    blocks_ = std::max(blocks_, divide_up(op.bytes, each));
  }
  direction.end = count_;
  args_.writes_remotely |= connection.is_between_gpus() || connection.is_in_host_memory();
  // Only an alltoallv in place has such a pair.
  for (int i = 0; i < args_.direction_count && first.bytes > 0 && !first.sending; ++i) {
    const MessageDesc& sent = messages_[args_.directions[i].first];
    if (peer_work_[i].peer == first.peer && sent.data == first.data && sent.bytes == first.bytes)
      direction.wait_for_send = static_cast<int8_t>(i);
  }
  peer_work_.at(args_.direction_count) = work;
  args_.directions[args_.direction_count++] = direction;
}

bool SendRecvBuilder::add_own(const P2pOp& send, const P2pOp& receive) {
  if (empty() || args_.own_bytes > 0 || send.data == receive.data) return false;
  args_.own_from = send.data;
  args_.own_to = receive.data;
  args_.own_bytes = send.bytes;
  blocks_ =
      std::max(blocks_, divide_up(send.bytes, args_.directions[0].channel_bytes_for(send.bytes)));
  return true;
}

void SendRecvBuilder::launch(const KernelContext& context, cudaStream_t stream) {
  static_cast<KernelContext&>(args_) = context;
  size_t same_gpu_threads = 0;
  for (int i = 0; i < args_.direction_count; ++i)
    same_gpu_threads +=
        args_.directions[i].sending && peer_work_[i].connection->is_same_gpu_thread() ? 1 : 0;
  stagger_launch(same_gpu_threads);
  launch_sendrecv(args_, messages_.data(), blocks_, stream);
  for (int i = 0; i < args_.direction_count; ++i)
    peer_work_[i].connection->count_chunks(args_.directions[i].sending, peer_work_[i].chunks);
}

std::optional<int> SendRecvBuilder::find_late_peer() const {
  for (int i = 0; i < args_.direction_count; ++i) {
    if (!peer_work_[i].connection->is_matched(args_.directions[i].sending, 0))
      return peer_work_[i].peer;
  }
  return std::nullopt;
}

}  // namespace tutti::cuda
