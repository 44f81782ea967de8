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

  P2pProtocol(TransportSet& transports, int rank, int ranks)
      : transports_(transports), rank_(rank), peers_(ranks) {}

  void add(Item& item);
  // Returns whether anything moved. With `wakeups`, also arms the transports and lists them there.
  bool sweep(std::vector<pollfd>* wakeups);
  // The deliveries that have finished. The caller empties it.
  std::vector<P2pRequest*>& finished() { return finished_; }
  // Forgets every item.
  void clear();

  // What the open items wait for, less `polls` and `blocks`.
  void list_stalls(std::vector<Stall>& stalls);
  // Whether a stream has broken since it was last asked.
  bool take_new_error() { return std::exchange(has_new_error_, false); }

 private:
  using Header = MessageHeader;
  using Kind = Header::Kind;

  static constexpr size_t kEagerBytes = 16 * kKiB;
  static constexpr size_t kCredit = 256 * kKiB;
  static constexpr size_t kMaxFreeBuffers = 64;

  struct Frame {
    Header header{};
    Item* item = nullptr;
    size_t moved = 0;
  };
  struct PeerState {
    explicit PeerState(std::pmr::memory_resource* memory)
        : outgoing(memory), awaiting_cts(memory), awaiting_data(memory) {}

    OpenMessages open;
    std::pmr::deque<Frame> outgoing;
    Frame incoming;
    std::vector<std::byte> unexpected_payload;  // Takes an eager payload that has no receive.
    std::pmr::unordered_map<uint64_t, Item*> awaiting_cts;
    std::pmr::deque<std::pair<uint64_t, Item*>> awaiting_data;  // Their data comes in this order.
    size_t credit = kCredit;
    size_t credit_to_return = 0;
    uint64_t bytes_moved = 0;
    uint64_t bytes_moved_when_listed = 0;
    // Why each direction has ended. What the peer sent can still be read after the other has.
    std::string send_error;
    std::string receive_error;
    bool is_active = false;
  };

  PeerState& state_of(int peer);
  void open(Item& item);
  void finish(Item& item);
  void add_receive(Item& receive);
  void add_send(Item& send);
  void match(Item& receive, int source, const Header& header);
  void on_message(UnexpectedMessage message);
  void deliver(Item& receive, UnexpectedMessage message);

  bool progress_peer(int peer, std::vector<pollfd>* wakeups);
  template <class Io>
  void try_io(std::string& error, Io io);
  void send_frames(int peer, PeerState& state);
  void receive_frame(int peer, PeerState& state);
  void on_header(int peer, PeerState& state);
  void on_frame_end(int peer, PeerState& state);
  InFlight in_flight_from(int peer);

  TransportSet& transports_;
  int rank_;
  std::pmr::unsynchronized_pool_resource memory_;
  TagMatcher matcher_{&memory_};
  std::vector<std::unique_ptr<PeerState>> peers_;  // Made when first needed.
  std::vector<int> active_;                        // The peers that may have open items.
  OpenMessages from_any_source_;
  int last_source_ = 0;  // The last to be matched with such a receive.
  std::vector<P2pRequest*> finished_;
  std::vector<std::vector<std::byte>> free_buffers_;  // Payload buffers to use again.
  uint64_t last_id_ = 0;
  bool has_new_error_ = false;
};

}  // namespace tutti
