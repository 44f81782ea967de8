#pragma once

// The wire protocol of host sends and receives: eager for small messages, and rendezvous for the
// rest.
//
// Eager: the header and the payload go at once, and the receiver buffers them if no receive is
// posted. Each eager message uses up some of the sender's credit, which bounds that buffering.
//
// Rendezvous: the sender sends a request to send (RTS). Once a receive matches, the receiver
// answers clear to send (CTS), and the data goes straight into the receive's buffer. On a
// zero-copy transport, both ends post the data of a large message, and no frame carries it.
//
// A CTS also returns the credit of the eager messages matched so far. A sender that runs out of
// credit falls back to rendezvous, and so gets its credit back.

#include <poll.h>

#include <deque>

#include "collective/p2p/open_messages.h"
#include "collective/p2p/tag_matcher.h"
#include "core/thresholds.h"
#include "transport/posted_message.h"
#include "transport/transport_set.h"

namespace tutti {

// Nothing here blocks, and one thread uses it at a time.
class P2pProtocol {
 public:
  using Item = P2pRequest::Item;

  P2pProtocol(TransportSet& transports, int rank, int ranks)
      : transports_(transports), rank_(rank), peers_(ranks) {}

  // Posts a send or a receive. `item` must stay valid until it finishes, or until `clear`.
  void add(Item& item);
  // Shortcuts for an eager message within a host, while no item is open. They need no item, and
  // change nothing unless they return true. A receive looks for its message up to `polls` times.
  bool try_send_now(const P2pOp& send);
  bool try_receive_now(const P2pOp& receive, int polls);
  // One pass of progress over the peers. Returns whether any bytes moved. With `wakeups`, it also
  // arms the transports, and appends the descriptors to poll.
  bool sweep(std::vector<pollfd>* wakeups);
  // The requests that have finished. The caller empties the list.
  std::vector<P2pRequest*>& finished() { return finished_; }
  // Finishes the receives whose timeout is deferred and that have no match, without data.
  void cancel_deferred_receives();
  // Forgets every item, and ends its transfer.
  void clear();

  // Appends what the open items wait for. The caller fills in `polls`, and clears `blocks`
  // where the program is not waiting.
  void list_stalls(std::vector<Stall>& stalls);
  // Whether a connection has broken since the last call.
  bool take_new_error() { return std::exchange(has_new_error_, false); }

 private:
  using Header = MessageHeader;
  using Kind = Header::Kind;

  // Buffers of unexpected messages are reused, up to this many, to avoid allocations.
  static constexpr size_t kMaxFreeBuffers = 64;
  // How many posted messages move at once in each direction, to hide each other's handshakes.
  static constexpr size_t kMaxMovingMessages = 4;

  struct Frame {
    Header header{};
    Item* item = nullptr;
    size_t moved = 0;  // Bytes of the header, and then of the payload.
  };
  struct PostedItem {
    PostedMessage message;
    Item* item;
  };
  using PostedQueue = std::pmr::deque<PostedItem>;  // In CTS order, which both ends see.
  struct PeerState {
    explicit PeerState(std::pmr::memory_resource* memory)
        : outgoing(memory),
          awaiting_cts(memory),
          awaiting_data(memory),
          posted_sends(memory),
          posted_receives(memory) {}

    OpenMessages open;
    std::pmr::deque<Frame> outgoing;
    Frame incoming;
    std::vector<std::byte> unexpected_payload;  // For an incoming eager message with no receive.
    std::pmr::unordered_map<uint64_t, Item*> awaiting_cts;      // Sends, by ID.
    std::pmr::deque<std::pair<uint64_t, Item*>> awaiting_data;  // Receives, in CTS order.
    PostedQueue posted_sends;
    PostedQueue posted_receives;
    size_t credit = thresholds.eager_credit_bytes;  // What this rank may still send eagerly.
    size_t credit_to_return = 0;                    // Goes to the peer with the next CTS.
    uint64_t bytes_moved = 0;  // In both directions. Each step of a posted message counts 1.
    uint64_t bytes_moved_when_listed = 0;
    // Why each direction has ended, if it has. The peer's data can still be read after a send
    // fails.
    std::string send_error;
    std::string receive_error;
    bool is_active = false;  // In `active_`.
  };

  PeerState& state_of(int peer) { return peers_[peer] ? *peers_[peer] : add_peer(peer); }
  [[gnu::cold]] PeerState& add_peer(int peer);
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
  bool try_post(Item& item, uint64_t id, size_t bytes);
  void advance_posted(PeerState& state, PostedQueue& queue);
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
  int last_source_ = 0;  // The last peer to match a receive from any source.
  std::vector<P2pRequest*> finished_;
  std::vector<std::vector<std::byte>> free_buffers_;
  uint64_t last_id_ = 0;
  bool has_new_error_ = false;
};

}  // namespace tutti
