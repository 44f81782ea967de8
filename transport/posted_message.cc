#include "transport/posted_message.h"

#include "core/hash.h"
#include "core/thresholds.h"

namespace tutti {

PostedMessage::PostedMessage(ZeroCopyTransport& transport, int peer, bool is_send, uint64_t key,
                             std::span<std::byte> buffer, size_t size)
    : transport_(&transport),
      peer_(peer),
      is_send_(is_send),
      key_(mix(mix(0, key), size)),
      buffer_(buffer),
      size_(size),
      piece_bytes_(thresholds.piece_bytes),
      pieces_((size + piece_bytes_ - 1) / piece_bytes_) {}

bool PostedMessage::advance(size_t consumed) {
  if (posted_ == 0) {
    if (!transport_->try_connect(peer_)) return false;
    is_registered_ = transport_->register_memory(peer_, {buffer_.data(), buffer_.size()});
  }
  const size_t before = posted_ + completed_;
  while (can_post(consumed)) post_next();
  while (completed_ < posted_ && transport_->test(requests_[completed_ % kWindow])) ++completed_;
  while (can_post(consumed)) post_next();
  return posted_ + completed_ > before;
}

bool PostedMessage::can_post(size_t consumed) const {
  if (posted_ > pieces_ || posted_ - completed_ == kWindow) return false;
  if (posted_ == pieces_) return !is_send_ || completed_ == pieces_;
  return std::min((posted_ + 1) * piece_bytes_, size_) <= consumed + buffer_.size();
}

void PostedMessage::post_next() {
  const size_t offset = std::min(posted_ * piece_bytes_, size_);
  const Transport::Bytes bytes{at(offset), std::min(piece_bytes_, size_ - offset)};
  requests_[posted_ % kWindow] =
      transport_->post(peer_, {is_send_, mix(key_, posted_), bytes, is_registered_});
  ++posted_;
}

}  // namespace tutti
