#include "cuda/p2p/proxy.h"

#include "cuda/p2p/tags.h"

namespace tutti::cuda {

Proxy::~Proxy() {
  for (const auto& work : {sending_, receiving_}) {
    try {
      if (work) work->wait();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the communicator keeps the error.
    }
  }
}

Work Proxy::start(bool sending, Slot& slot, size_t bytes) {
  const P2pOp op{sending,
                 reinterpret_cast<std::byte*>(&slot),
                 offsetof(Slot, data) + bytes,
                 DataType::u8,
                 peer_,
                 kProxyTag,
                 !sending};
  return host_p2p_.submit({&op, 1}, timeout_, true);
}

bool Proxy::progress() {
  const uint64_t before = sent_ + received_;
  if (!sending_ && has_pending_send()) {
    Slot& slot = slots_->out[(sent_ + 1) % 2];
    slot.header = out_.headers[(sent_ + 1) % 2];
    sending_ = start(true, slot, slot.header.bytes);
  }
  if (sending_ && sending_->test()) {
    sending_.reset();
    write(out_.head, ++sent_);
  }

  // A chunk is received only once the stream waits for it, which shows that its slot is free.
  Slot& slot = slots_->in[(received_ + 1) % 2];
  if (!receiving_ && CopyFifo::chunk_of(read(in_.wants)) > received_)
    receiving_ = start(false, slot, CopyFifo::kSlotBytes);
  if (receiving_ && receiving_->test()) {
    receiving_.reset();
    CopyFifo::SlotHeader& header = in_.headers[++received_ % 2];
    for (const int i : {0, 1}) write(header.flags[i], slot.header.flags[i]);
  }
  return sent_ + received_ > before;
}

}  // namespace tutti::cuda
