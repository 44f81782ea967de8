#pragma once

// MPI-style tag matching, with a queue of posted receives and a queue of unexpected messages.

#include <list>
#include <memory_resource>
#include <unordered_map>

#include "collective/p2p/request.h"

namespace tutti {

// The header of each frame between two ranks. protocol.h describes the kinds.
struct MessageHeader {
  enum class Kind : uint8_t { eager, rts, cts, data };

  Kind kind;
  DataType type;
  uint16_t subtype;
  int32_t tag;
  uint64_t bytes;  // The message's size. In a CTS, the credit that is returned.
  uint64_t id;     // The ID of the sender's item.

  size_t payload() const { return kind == Kind::eager || kind == Kind::data ? bytes : 0; }
  // The credit that the message takes if it is sent eagerly.
  size_t cost() const { return sizeof(MessageHeader) + bytes; }
};

// An eager message or an RTS that may have arrived before its receive was posted.
struct UnexpectedMessage {
  int source;
  MessageHeader header;
  std::vector<std::byte> payload;
  P2pRequest::Item* self_send;  // The send, if this rank is sending to itself.
};

// Matches by source and tag, in constant time. A message takes the oldest receive that fits. A
// receive from any source takes the sources round-robin, so that none starves.
class TagMatcher {
 public:
  using Item = P2pRequest::Item;

  explicit TagMatcher(std::pmr::memory_resource* memory)
      : posted_(memory), unexpected_(memory), sources_by_tag_(memory) {}

  void add_receive(Item& receive);
  // Removes and returns the oldest receive that matches, or null.
  Item* take_receive(int source, int tag);
  // Removes and returns the receives whose timeout is deferred.
  std::vector<Item*> take_deferred_receives();

  void add_message(UnexpectedMessage message);
  // `source` may be any_source.
  bool has_message(int source, int tag) const;
  std::optional<UnexpectedMessage> take_message(int source, int tag);

  void clear();

 private:
  using Sources = std::pmr::list<int>;
  // A FIFO, linked through Item::next_to_match.
  struct Receives {
    Item* oldest;
    Item* newest;
  };
  struct Messages {
    std::pmr::list<UnexpectedMessage> queue;
    Sources::iterator position;  // This source's entry in `sources_by_tag_`.
  };

  static uint64_t key_of(int source, int tag) {
    return uint64_t{static_cast<uint32_t>(source)} << 32 | static_cast<uint32_t>(tag);
  }

  std::pmr::unordered_map<uint64_t, Receives> posted_;
  size_t from_any_source_ = 0;  // How many posted receives accept any source.
  std::pmr::unordered_map<uint64_t, Messages> unexpected_;
  // The sources that have an unexpected message with each tag, in round-robin order.
  std::pmr::unordered_map<int, Sources> sources_by_tag_;
};

}  // namespace tutti
