#pragma once

// One end of a large message on a zero-copy transport: a window of pieces, and then a confirmation.
//
// The receiver fetches each piece from the sender's memory. One that is slow or stopped may do so
// after the sender's call has failed, and its buffer holds something else. So the data counts only
// once the sender has seen all pieces complete, and has confirmed that with an empty piece.

#include <algorithm>
#include <array>
#include <span>

#include "transport/zero_copy_transport.h"

namespace tutti {

class PostedMessage {
 public:
  // Both ends give the same `key` and `size`, and no other open message between them has that key.
  // A receiver's `buffer` may be shorter than `size`: it is then a ring of whole pieces.
  PostedMessage(ZeroCopyTransport& transport, int peer, bool is_send, uint64_t key,
                std::span<std::byte> buffer, size_t size);

  // Posts what the window allows, and collects what is complete. The first `consumed` bytes of the
  // message may be overwritten. Returns whether anything changed.
  bool advance(size_t consumed);

  // How many bytes from the start are complete, though perhaps not yet confirmed.
  size_t bytes_moved() const { return std::min(completed_ * piece_bytes_, size_); }
  std::byte* at(size_t offset) const { return buffer_.data() + offset % buffer_.size(); }
  // Whether it needs the peer in order to go on.
  bool is_waiting() const { return completed_ < posted_ || posted_ == 0; }
  bool done() const { return completed_ > pieces_; }

 private:
  // 4 MiB in flight, which covers a round trip of 80 us at 400 Gbit/s.
  static constexpr size_t kWindow = 8;

  bool can_post(size_t consumed) const;
  void post_next();

  ZeroCopyTransport* transport_;
  int peer_;
  bool is_send_;
  bool is_registered_ = false;
  uint64_t key_;
  std::span<std::byte> buffer_;
  size_t size_;
  size_t piece_bytes_;
  size_t pieces_;  // Not counting the confirmation, which has this index.
  size_t posted_ = 0;
  size_t completed_ = 0;
  std::array<ZeroCopyTransport::Request, kWindow> requests_{};
};

}  // namespace tutti
