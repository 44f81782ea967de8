// A rendezvous over sockets, in a star. The server is rank 0, or the process that made the
// invitation. It gathers a Request from each client, and sends every client the same Reply. The
// connections stay encrypted, since the job's key is derived from the payloads.

#include <cerrno>
#include <list>
#include <thread>

#include "core/threads.h"
#include "core/wire.h"
#include "transport/rendezvous/descriptor_allowance.h"
#include "transport/rendezvous/host_lookup.h"
#include "transport/rendezvous/rendezvous.h"
#include "transport/sockets/acceptor.h"
#include "transport/sockets/connector.h"
#include "transport/sockets/framed_socket.h"

namespace tutti {
namespace {

// How long past its own deadline a client waits for the server to name the absent ranks.
constexpr milliseconds kReplyGraceTime = 1s;
// After a rank has disconnected, how long rank 0 keeps listening to tell the ranks yet to arrive.
constexpr auto kLateRankWait = 10s;

// A LaunchId follows it, but not from older versions, which must still get their mismatch reported.
struct Request {
  int rank = 0;
  int size = 0;
  milliseconds time_left{};  // The server gives up at the earliest deadline of any rank.
  std::string payload;

  template <class Archive>
  void fields(Archive& archive) {
    archive(rank, size, time_left, payload);
  }
};

struct Reply {
  std::vector<std::string> payloads;
  BootstrapError error;

  template <class Archive>
  void fields(Archive& archive) {
    archive(payloads, error);
  }
};

class RendezvousServer final : public Rendezvous {
 public:
  // An invitation's server is not a rank. It has rank -1, and learns the size of the job from the
  // first request. `note` ends the message of a timeout.
  RendezvousServer(const BootstrapArgs& bootstrap, std::vector<Descriptor> listeners,
                   std::string note = {})
      : bootstrap_(bootstrap),
        allowance_(std::in_place, bootstrap.size),
        acceptor_(std::in_place, std::move(listeners), bootstrap.secret),
        note_(std::move(note)) {}

  std::vector<std::string> exchange(const std::string& payload) override {
    reply_ = {std::vector<std::string>(bootstrap_.size), {}};
    reply_.payloads[0] = payload;
    arrived_.assign(bootstrap_.size, false);
    arrived_[0] = bootstrap_.rank == 0;
    while (reply_.error.code < 0 && !absent().empty()) {
      if (!bootstrap_.deadline.is_over())
        poll_peers();
      else
        set_timeout_error();
    }
    if (acceptor_ && reply_.error.code == static_cast<int32_t>(ErrorCode::peer_lost))
      notify_late_ranks();
    // Free the port before replying: a rank may then connect its next job at the same address.
    acceptor_.reset();
    peers_.remove_if([](const Peer& peer) { return peer.rank < 0; });
    send_replies();
    reply_.error.throw_if_set();
    return reply_.payloads;
  }

 private:
  struct Peer {
    FramedSocket socket;
    int rank = -1;  // Unknown until its first request.
  };

  std::vector<int> absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < bootstrap_.size; ++rank) {
      if (!arrived_[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  // Sends the error to each rank as it arrives. A late rank would otherwise find no server, and
  // blame rank 0 for the failure of another rank.
  void notify_late_ranks() {
    const BootstrapError cause = reply_.error;
    if (bootstrap_.rank == 0) bootstrap_.deadline.shorten_to(kLateRankWait);
    while (!absent().empty() && !bootstrap_.deadline.is_over()) {
      peers_.remove_if([&](Peer& peer) {
        if (peer.rank >= 0) peer.socket.send(encode(Reply{{}, cause}));
        return peer.rank >= 0;
      });
      poll_peers();
      reply_.error = cause;
    }
  }

  void set_timeout_error() {
    reply_.error = BootstrapError::timed_out(bootstrap_, absent());
    if (acceptor_) reply_.error.message += note_ + stranger_note_;
    if (acceptor_ && acceptor_->refused() > 0) {
      reply_.error.message += fmt::format(
          "; {} connection(s) were refused, from another program or with another "
          "TUTTI_SECRET",
          acceptor_->refused());
    }
  }

  void poll_peers() {
    std::vector<pollfd> interests;
    if (acceptor_) acceptor_->add_interests(interests);
    for (const Peer& peer : peers_) interests.push_back(peer.socket.interest());
    poll_for(interests, std::min(bootstrap_.deadline.next_sleep(), Acceptor::kMaxSleep));
    if (acceptor_) {
      acceptor_->serve([&](Connection connection) {
        peers_.push_back({FramedSocket(std::move(connection), 2 * kMaxPayload)});
      });
    }
    peers_.remove_if([&](Peer& peer) { return !read_request(peer); });
  }

  // Handles the peer's next request, if it has arrived. Returns false if the peer is to be dropped.
  bool read_request(Peer& peer) {
    const auto frame = peer.socket.receive();
    if (!frame) {
      if (!peer.socket.is_open() && peer.rank >= 0) {
        reply_.error = {static_cast<int32_t>(ErrorCode::peer_lost),
                        fmt::format("rank {} left while the ranks were connecting", peer.rank),
                        {peer.rank}};
      }
      return peer.socket.is_open();
    }
    Request request;
    LaunchId launch;
    try {
      Reader reader(*frame);
      reader(request);
      if (!reader.is_at_end()) reader(launch);
    } catch (const Error&) {
      return false;
    }
    if (request.rank <= bootstrap_.rank || request.rank >= request.size || request.size > kMaxRanks)
      return false;
    if (!bootstrap_.launch.admits(launch)) {
      peer.socket.send(
          encode(Reply{{}, BootstrapError::wrong_launch(request.rank, launch, bootstrap_.launch)}));
      stranger_note_ = fmt::format("; a rank from {} was refused, since this is {}", launch.name,
                                   bootstrap_.launch.name);
      return false;
    }
    if (bootstrap_.rank < 0 && !std::exchange(has_size_, true)) {
      bootstrap_.size = request.size;
      allowance_.emplace(bootstrap_.size);
      reply_.payloads.resize(bootstrap_.size);
      arrived_.resize(bootstrap_.size);
    }
    peer.rank = request.rank;
    if (request.size != bootstrap_.size) {
      reply_.error = BootstrapError::wrong_size(bootstrap_, request.rank, request.size);
    } else if (arrived_[request.rank]) {
      reply_.error = {static_cast<int32_t>(ErrorCode::mismatch),
                      fmt::format("two processes say that they are rank {}", request.rank),
                      {request.rank}};
    } else {
      arrived_[request.rank] = true;
      reply_.payloads[request.rank] = request.payload;
      bootstrap_.deadline.shorten_to(std::clamp(request.time_left, 0ms, kMaxTimeout));
    }
    return true;
  }

  void send_replies() {
    const std::string frame = encode(reply_);
    const Countdown deadline(std::max(bootstrap_.deadline.left(), kReplyGraceTime));
    for (Peer& peer : peers_) {
      peer.socket.send(frame);
      while (!peer.socket.flush() && !deadline.is_over()) {
        pollfd interest = peer.socket.interest();
        poll_for({&interest, 1}, deadline.next_sleep());
      }
    }
  }

  BootstrapArgs bootstrap_;
  std::optional<DescriptorAllowance> allowance_;
  std::optional<Acceptor> acceptor_;  // Only during the first exchange.
  std::string note_;
  std::string stranger_note_;
  std::list<Peer> peers_;
  Reply reply_;
  std::vector<bool> arrived_;  // By rank, for the current exchange.
  bool has_size_ = false;
};

class RendezvousClient final : public Rendezvous {
 public:
  // Retries until rank 0 listens. An invitation's server listened before its URL existed, so there
  // the first failure is final. `locate` gives the server's addresses for each attempt.
  RendezvousClient(const BootstrapArgs& bootstrap,
                   const std::function<std::vector<Address>(const BootstrapArgs&)>& locate,
                   bool invited = false)
      : bootstrap_(bootstrap), invited_(invited) {
    std::string reasons;
    std::vector<Address> addresses;
    for (auto pause = 1ms; addresses.empty() || !bootstrap_.deadline.is_over();
         pause = std::min(pause * 2, 100ms)) {
      addresses = locate(bootstrap_);
      try {
        for (Connector connector(addresses, bootstrap.secret, "rendezvous");
             !bootstrap_.deadline.is_over(); connector.sleep(bootstrap_.deadline.next_sleep())) {
          socket_ = FramedSocket(connector.advance(), kMaxGatheredBytes);
          if (socket_.is_open()) return;
        }
      } catch (const Error& error) {
        if (error.code() == ErrorCode::system) throw;
        reasons = message_of(error);
        if (invited) {
          fail(error.code(),
               "the invitation is used up, or its maker is gone, out of reach or has another "
               "TUTTI_SECRET{}",
               reasons);
        }
        if (error.code() == ErrorCode::mismatch) {
          fail(ErrorCode::mismatch,
               "the rendezvous refused rank {}: rank 0 has another TUTTI_SECRET, or another "
               "program has that port{}",
               bootstrap.rank, reasons);
        }
      }
      std::this_thread::sleep_for(std::min(pause, bootstrap_.deadline.next_sleep()));
    }
    blame_server(ErrorCode::timeout,
                 fmt::format("did not open the rendezvous at {} within {}, or has given it up{}",
                             addresses[0].describe(), describe(bootstrap.timeout), reasons));
  }

  std::vector<std::string> exchange(const std::string& payload) override {
    socket_.send(
        encode(Request{bootstrap_.rank, bootstrap_.size, bootstrap_.deadline.left(), payload},
               bootstrap_.launch));
    const Countdown reply_deadline(bootstrap_.deadline.left() + kReplyGraceTime);
    std::optional<std::string> frame;
    while (!(frame = socket_.receive())) {
      if (!socket_.is_open()) blame_server(ErrorCode::peer_lost, "closed the rendezvous");
      if (reply_deadline.is_over())
        blame_server(ErrorCode::timeout, "did not answer within " + describe(bootstrap_.timeout));
      pollfd interest = socket_.interest();
      poll_for({&interest, 1}, reply_deadline.next_sleep());
      socket_.flush();
    }
    const auto reply = decode<Reply>(*frame);
    reply.error.throw_if_set();
    if (std::ssize(reply.payloads) != bootstrap_.size)
      fail(ErrorCode::system, "the rendezvous is not tutti's");
    return reply.payloads;
  }

 private:
  [[noreturn]] void blame_server(ErrorCode code, const std::string& what) const {
    if (invited_) fail(code, "the maker of the invitation {}", what);
    throw Error(code, "rank 0 " + what, {0});
  }

  BootstrapArgs bootstrap_;
  bool invited_;
  FramedSocket socket_;
};

// Listens at those of `addresses` that this host has. It may lack ::1, say, where IPv6 is off.
std::vector<Descriptor> listen_at_own(const std::vector<Address>& addresses) {
  std::vector<Descriptor> listeners;
  std::string reason;
  for (const Address& address : addresses) {
    try {
      listeners.push_back(listen_at(address));
    } catch (const Error& error) {
      if (errno != EADDRNOTAVAIL && errno != EAFNOSUPPORT) reason = message_of(error);
    }
  }
  if (listeners.empty() && !reason.empty())
    fail(ErrorCode::system, "rank 0 hosts the rendezvous, but {}", reason);
  return listeners;
}

// Others may reach rank 0 by a name that it cannot resolve yet or resolves to loopback, or through
// a service or NAT. It then listens at the wildcard addresses.
std::unique_ptr<Rendezvous> host_tcp_rendezvous(const BootstrapArgs& bootstrap, HostLookup& lookup,
                                                int port) {
  const std::vector<Address> addresses = lookup.find(bootstrap.deadline);
  const bool is_loopback =
      std::all_of(addresses.begin(), addresses.end(), std::mem_fn(&Address::is_loopback));
  std::vector<Descriptor> listeners;
  if (lookup.means_loopback() || !is_loopback) listeners = listen_at_own(addresses);
  std::string note;
  if (listeners.empty() && !lookup.means_loopback()) {
    listeners =
        listen_at_own({Address::resolve("0.0.0.0", port)[0], Address::resolve("::", port)[0]});
    note = fmt::format("; rank 0 listened at all its addresses, so check that {} leads to its host",
                       lookup.describe());
  }
  if (listeners.empty())
    fail(ErrorCode::system, "rank 0 hosts the rendezvous, but cannot listen on {}",
         lookup.describe());
  return std::make_unique<RendezvousServer>(bootstrap, std::move(listeners), std::move(note));
}

}  // namespace

std::unique_ptr<Rendezvous> tcp_rendezvous(const BootstrapArgs& bootstrap, const std::string& host,
                                           int port) {
  HostLookup lookup(host, port);
  if (bootstrap.rank == 0) return host_tcp_rendezvous(bootstrap, lookup, port);
  return std::make_unique<RendezvousClient>(
      bootstrap, [&](const BootstrapArgs& running) { return lookup.await(running); });
}

std::unique_ptr<Rendezvous> local_rendezvous(const BootstrapArgs& bootstrap, uint64_t name) {
  std::vector addresses{Address::local(name)};
  if (bootstrap.rank == 0)
    return std::make_unique<RendezvousServer>(bootstrap, listen_at_own(addresses));
  return std::make_unique<RendezvousClient>(bootstrap,
                                            [&](const BootstrapArgs&) { return addresses; });
}

void serve_invitation(std::vector<Descriptor> listeners, const Key& secret, milliseconds timeout) {
  const auto server = std::make_shared<RendezvousServer>(BootstrapArgs{-1, 1, timeout, secret},
                                                         std::move(listeners));
  start_thread("tutti-bootstrap", [server] {
    try {
      while (true) server->exchange({});
    } catch (const std::exception&) {
      // The ranks have disconnected, or have been sent the reason for the failure.
    }
  }).detach();
}

std::unique_ptr<Rendezvous> invitation_rendezvous(const BootstrapArgs& bootstrap,
                                                  const std::vector<Address>& addresses) {
  return std::make_unique<RendezvousClient>(
      bootstrap, [&](const BootstrapArgs&) { return addresses; }, true);
}

}  // namespace tutti
