#pragma once

#include <array>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "transport/framed_socket.h"
#include "transport/interfaces.h"

namespace tutti {

// How to reach a rank.
struct Contact {
  Address local;
  std::vector<Address> cards;

  template <class Archive>
  void fields(Archive& archive) {
    archive(local, cards);
  }
};

using JobKey = std::array<uint64_t, 2>;

// Makes every socket between the ranks of a job, behind one set of listeners per rank. A
// connection is known by who dialled it and by a `line` number that both ends derive. Thread-safe.
class Switchboard {
 public:
  static constexpr int kLocal = -1;  // In place of a card: a Unix socket.

  Switchboard();

  void listen_on_cards(const std::vector<Interface>& cards);
  const Contact& contact() const { return own_; }
  void join(int rank, const JobKey& key, std::vector<Contact> contacts);
  int rank() const { return rank_; }

  // Needs no answer from the peer's program. Throws `peer_lost` if the peer does not listen.
  Descriptor dial(int peer, uint64_t line, int card) const;
  // Empty until the peer has dialled.
  Descriptor answer(int peer, uint64_t line);
  // The lower rank dials and the higher answers.
  Descriptor link(int peer, uint64_t line, int card) {
    return rank_ < peer ? dial(peer, line, card) : answer(peer, line);
  }

 private:
  struct Greeting {
    JobKey key;
    uint64_t line;
    int64_t rank;
  };
  void take_calls();

  int rank_ = 0;
  JobKey key_{};
  Contact own_;
  std::vector<Contact> contacts_;
  std::vector<Descriptor> listeners_;

  std::mutex mutex_;
  std::list<std::pair<FramedSocket, Deadline>> unidentified_;
  std::map<std::pair<int, uint64_t>, Descriptor> on_hold_;
};

// One group's share of the switchboard: its own lines, and its own numbering of the ranks.
struct Lines {
  Switchboard* switchboard;
  uint64_t line;
  std::vector<int> job_ranks;

  Descriptor link(int peer, int card) const;
  bool dials(int peer) const { return switchboard->rank() < job_ranks[peer]; }
};

// Whether a rank listens at `local` on this host. Trying it is the only test that holds in
// containers, where host names and mounts say nothing.
bool is_on_this_host(const Address& local);

}  // namespace tutti
