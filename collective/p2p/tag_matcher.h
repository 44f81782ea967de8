#pragma once

#include <list>
#include <memory_resource>
#include <unordered_map>

#include "collective/p2p/request.h"

namespace tutti {

// What precedes each frame between two ranks.
struct MessageHeader {
  enum class Kind : uint8_t { eager, rts, cts, data };

  Kind kind;
  DataType type;
  uint16_t unused;
  int32_t tag;
  uint64_t bytes;  // In an acceptance, the credit returned.
  uint64_t id;     // The sender's.

  size_t payload() const { return kind == Kind::eager || kind == Kind::data ? bytes : 0; }
  size_t cost() const { return sizeof(MessageHeader) + bytes; }
};

// A message that came before its receive.
struct UnexpectedMessage {
  int source;
  MessageHeader header;
  std::vector<std::byte> payload;
  P2pRequest::Item* self_send;  // The send, if it is this rank's.
};

// Pairs messages with receives by source and tag, each in constant time. A message takes the oldest
// receive that fits. A receive from any source takes the sources in turn.
class TagMatcher {
 public:
  using Item = P2pRequest::Item;

  explicit TagMatcher(std::pmr::memory_resource* memory)
      : posted_(memory), unexpected_(memory), sources_by_tag_(memory) {}

  void add_receive(Item& receive);
  // Null if there is none.
  Item* take_receive(int source, int tag);

  void add_message(UnexpectedMessage message);
  // `source` may be any_source.
  bool has_message(int source, int tag) const;
  std::optional<UnexpectedMessage> take_message(int source, int tag);

  void clear();

 private:
  using Sources = std::pmr::list<int>;
  struct Receives {
    Item* oldest;
    Item* newest;
  };
  struct Messages {
    std::pmr::list<UnexpectedMessage> queue;
    Sources::iterator position;
  };

  static uint64_t key_of(int source, int tag) {
    return uint64_t{static_cast<uint32_t>(source)} << 32 | static_cast<uint32_t>(tag);
  }

  std::pmr::unordered_map<uint64_t, Receives> posted_;
  size_t from_any_source_ = 0;
  std::pmr::unordered_map<uint64_t, Messages> unexpected_;
  std::pmr::unordered_map<int, Sources>
      sources_by_tag_;  // By tag: who has a message, the next first.
};

}  // namespace tutti
