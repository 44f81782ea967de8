#pragma once

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "core/settings.h"
#include "transport/sockets/dial.h"
#include "transport/sockets/framed_socket.h"
#include "transport/sockets/interfaces.h"
#include "transport/sockets/reception.h"

namespace tutti {

// How to reach a rank.
struct Contact {
  Address local;
  std::vector<std::vector<Address>> interfaces;  // The best first.

  template <class Archive>
  void fields(Archive& archive) {
    archive(local, interfaces);
  }
};

// Makes every socket between the ranks of a job, behind one set of listeners per rank. A
// connection is known by who dialled it and by a `line` number that both ends derive, and proves
// the job's key. Thread-safe, once joined.
class Switchboard {
 public:
  Switchboard();
  ~Switchboard();

  void listen_on(const Interfaces& interfaces, PortRange ports);
  const Contact& contact() const { return own_; }
  // From now on a thread answers calls over TCP, if it listens for any.
  void join(int rank, const Key& key, std::vector<Contact> contacts, bool encrypt);
  int rank() const { return rank_; }

  // On this host. Needs no answer from the peer. Throws `peer_lost` if it does not listen.
  Descriptor dial_local(int peer, uint64_t line) const;
  // Empty until the peer has dialled.
  Descriptor answer_local(int peer, uint64_t line);

  // Over TCP, trying the peer's interface number `card` first. Call `advance` until it connects.
  Dial dial(int peer, uint64_t line, int card);
  Connection advance(Dial& dial, int peer);
  Connection answer(int peer, uint64_t line);

  // Whoever has dialled `line`, in either way, with their ranks.
  std::vector<std::pair<int, Connection>> answer_all(uint64_t line);

 private:
  using Caller = std::pair<int, uint64_t>;  // Its rank and line.
  Key key_of(int callee) const;
  Key proof(int callee, const Caller& caller) const;
  void take_local_calls();
  void take_calls(Reception& reception);

  int rank_ = 0;
  Key key_;
  bool encrypt_ = false;
  Contact own_;
  std::vector<Contact> contacts_;
  Descriptor local_listener_;
  std::vector<Descriptor> listeners_;

  std::mutex mutex_;
  std::list<FramedSocket> unidentified_;
  std::map<Caller, Connection> on_hold_;
  std::set<std::string> dead_ends_;  // Hosts' addresses that have failed, to try last.
  std::optional<Error> trouble_;     // Why the thread cannot take calls at present.
  Descriptor stop_;
  std::thread thread_;
};

// One connection of a pair, in the making. The lower rank dials, and the higher answers.
class Link {
 public:
  static constexpr int kLocal = -1;  // In place of a card: a Unix socket.

  Link(Switchboard& switchboard, int peer, uint64_t line, int card)
      : switchboard_(switchboard), peer_(peer), line_(line), card_(card) {}

  // Empty until both ends have come. Throws `peer_lost` if the peer cannot be reached.
  Connection advance();

 private:
  Switchboard& switchboard_;
  int peer_;
  uint64_t line_;
  int card_;
  std::optional<Dial> dial_;
};

// One group's share of the switchboard: its own lines, and its own numbering of the ranks.
struct Lines {
  Switchboard* switchboard;
  uint64_t line;
  std::vector<int> job_ranks;

  Link link(int peer, int card) const { return {*switchboard, job_ranks[peer], line, card}; }
  bool dials(int peer) const { return switchboard->rank() < job_ranks[peer]; }
};

// Whether a rank listens at `local` on this host. Trying it is the only test that holds in
// containers, where host names and mounts say nothing.
bool is_on_this_host(const Address& local);

}  // namespace tutti
