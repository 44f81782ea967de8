#pragma once

#include "collective/pairs/delivery.h"
#include "core/types.h"
#include "transport/mesh.h"

namespace tutti {

// Matches sends with receives by peer and tag, and moves their bytes. Nothing here blocks, and one
// thread uses it at a time.
//
// A small message goes at once, while the sender has credit with the receiver; that bounds what a
// receiver holds for receives not yet made. Any other is offered, and goes once it is accepted.
// Credit comes back with an acceptance and never unasked, since bytes that reach a closed TCP
// socket make it drop what it has yet to send.
class Sorter {
 public:
  using Item = Delivery::Item;

  Sorter(Mesh& mesh, int rank, int ranks) : mesh_(mesh), rank_(rank), pairs_(ranks) {}

  void add(Item& item);
  // Returns whether anything moved. With `wakeups`, also arms the transports and lists them there.
  bool sweep(std::vector<pollfd>* wakeups);
  // Forgets every item.
  void clear();
  // The bytes that have moved to and from `peer`.
  uint64_t traffic(int peer) const { return peer == any_source ? 0 : pairs_[peer].traffic; }

 private:
  static constexpr size_t kEagerBytes = 16 * kKiB;
  static constexpr size_t kCredit = 256 * kKiB;

  enum class Kind : uint8_t { eager, offer, accept, data };
  struct Header {
    Kind kind;
    DataType type;
    uint16_t unused;
    int32_t tag;
    uint64_t bytes;  // In an acceptance, the credit returned.
    uint64_t id;     // The sender's.

    size_t payload() const { return kind == Kind::eager || kind == Kind::data ? bytes : 0; }
    size_t cost() const { return sizeof(Header) + bytes; }
  };
  struct Frame {
    Header header{};
    Item* item = nullptr;  // Done when the frame is.
    size_t moved = 0;
  };
  // A message that came before its receive.
  struct Early {
    int source;
    Header header;
    std::vector<std::byte> payload;
    Item* own;  // The send, if it is this rank's.
  };
  struct Pair {
    std::vector<Frame> outgoing;
    Frame incoming;
    std::vector<std::byte> unclaimed;  // Takes an eager payload that has no receive.
    std::vector<Item*> offered;
    std::vector<std::pair<uint64_t, Item*>> accepted;
    size_t credit = kCredit;
    size_t owed = 0;
    uint64_t traffic = 0;
    bool broken = false;
  };

  Item* claim_receive(int source, const Header& header);
  void match(Item& receive, int source, const Header& header);
  void arrive(Early message);
  void hand_over(Item& receive, Early message);
  bool expects_from(int peer) const;
  void push(int peer);
  void pull(int peer);
  void open_frame(int peer);
  void close_frame(int peer);

  Mesh& mesh_;
  int rank_;
  std::vector<Pair> pairs_;
  std::vector<Item*> receives_;
  std::vector<Early> early_;
  std::vector<std::vector<std::byte>> spare_;  // Payload buffers to use again.
  uint64_t ids_ = 0;
};

}  // namespace tutti
