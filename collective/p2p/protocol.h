#pragma once

#include <poll.h>

#include <deque>

#include "collective/p2p/open_messages.h"
#include "collective/p2p/tag_matcher.h"
#include "transport/transport_set.h"

namespace tutti {

// Moves the bytes of sends and receives. Nothing here blocks, and one thread uses it at a time.
//
// A small message goes at once, while the sender has credit with the receiver; that bounds what a
// receiver holds for receives not yet made. Any other is offered, and goes once it is accepted.
// Credit comes back with an acceptance.
class P2pProtocol {
 public:
  using Item = P2pRequest::Item;

  P2pProtocol(TransportSet& mesh, int rank, int ranks)
      : transports_(mesh), rank_(rank), pairs_(ranks) {}

  void add(Item& item);
  // Returns whether anything moved. With `wakeups`, also arms the transports and lists them there.
  bool sweep(std::vector<pollfd>* wakeups);
  // The deliveries that have finished. The caller empties it.
  std::vector<P2pRequest*>& finished() { return finished_; }
  // Forgets every item.
  void clear();

  // What the open items wait for, less `looks` and `blocks`.
  void list_stalls(std::vector<Stall>& stalls);
  // Whether a stream has broken since it was last asked.
  bool has_new_break() { return std::exchange(has_new_break_, false); }

 private:
  using Header = MessageHeader;
  using Kind = Header::Kind;

  static constexpr size_t kEagerBytes = 16 * kKiB;
  static constexpr size_t kCredit = 256 * kKiB;
  static constexpr size_t kMaxSpareBuffers = 64;

  struct Frame {
    Header header{};
    Item* item = nullptr;
    size_t moved = 0;
  };
  struct Pair {
    explicit Pair(std::pmr::memory_resource* memory)
        : outgoing(memory), offered(memory), accepted(memory) {}

    OpenMessages open;
    std::pmr::deque<Frame> outgoing;
    Frame incoming;
    std::vector<std::byte> unclaimed;  // Takes an eager payload that has no receive.
    std::pmr::unordered_map<uint64_t, Item*> offered;
    std::pmr::deque<std::pair<uint64_t, Item*>> accepted;  // Their data comes in this order.
    size_t credit = kCredit;
    size_t owed = 0;
    uint64_t traffic = 0;
    uint64_t traffic_when_listed = 0;
    // Why each direction has ended. What the peer sent can still be read after the other has.
    std::string send_error;
    std::string receive_error;
    bool is_active = false;
  };

  Pair& pair_with(int peer);
  void open(Item& item);
  void finish(Item& item);
  void add_receive(Item& receive);
  void add_send(Item& send);
  void match(Item& receive, int source, const Header& header);
  void arrive(UnexpectedMessage message);
  void hand_over(Item& receive, UnexpectedMessage message);

  bool serve(int peer, std::vector<pollfd>* wakeups);
  template <class Move>
  void unless_ended(std::string& error, Move move);
  void push(int peer, Pair& pair);
  void pull(int peer, Pair& pair);
  void open_frame(int peer, Pair& pair);
  void close_frame(int peer, Pair& pair);
  InFlight in_flight_from(int peer);

  TransportSet& transports_;
  int rank_;
  std::pmr::unsynchronized_pool_resource memory_;
  TagMatcher matcher_{&memory_};
  std::vector<std::unique_ptr<Pair>> pairs_;  // Made when first needed.
  std::vector<int> active_;                   // The peers that may have open items.
  OpenMessages from_any_source_;
  int last_source_ = 0;  // The last to be matched with such a receive.
  std::vector<P2pRequest*> finished_;
  std::vector<std::vector<std::byte>> spare_;  // Payload buffers to use again.
  uint64_t ids_ = 0;
  bool has_new_break_ = false;
};

}  // namespace tutti
