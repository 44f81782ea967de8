#include "cuda/p2p/proxy.h"

#include "collective/health/diagnosis.h"

namespace tutti::cuda {

void Proxy::finish() {
  // During exit(), the engine's own thread is held, and would not abandon the message.
  if (message_ && host_p2p_.health().failed()) host_p2p_.release_buffers();
  try {
    if (message_) message_->wait();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the communicator keeps the error.
  }
  message_.reset();
  hold_.reset();
}

bool Proxy::progress(milliseconds timeout) {
  CopyFifo& fifo = pinned_.fifo;
  ProxyFifo::Slot& slot = pinned_.slots[(moved_ + 1) % 2];
  CopyFifo::SlotHeader& header = fifo.headers[(moved_ + 1) % 2];
  // A chunk is received only once the stream waits for it, which shows that its slot is free.
  if (!message_ &&
      (sending_ ? has_pending_send() : CopyFifo::chunk_of(read(fifo.wants)) > moved_)) {
    if (sending_) {
      hold_.emplace(host_p2p_.health());
      slot.header = header;
    }
    const size_t bytes = sending_ ? slot.header.bytes : CopyFifo::kSlotBytes;
    const P2pOp op{sending_,
                   reinterpret_cast<std::byte*>(&slot),
                   offsetof(ProxyFifo::Slot, data) + bytes,
                   DataType::u8,
                   peer_,
                   tag_,
                   !sending_};
    message_ = host_p2p_.submit({&op, 1}, timeout, true);
  }
  if (!message_ || !message_->test()) return false;
  message_.reset();
  ++moved_;
  if (sending_) {
    write(fifo.head, moved_);
    hold_.reset();
    return true;
  }
  if (slot.header.flags[0] != read(fifo.wants)) throw unexplained_mismatch(0, peer_);
  for (const int i : {0, 1}) write(header.flags[i], slot.header.flags[i]);
  return true;
}

}  // namespace tutti::cuda
