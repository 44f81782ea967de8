// Meeting at a socket. Rank 0, or whoever made the invitation, listens there, gathers the notes and
// sends them all back. It is always encrypted, since the notes carry the job's key.

#include <list>
#include <thread>

#include "core/threads.h"
#include "core/wire.h"
#include "transport/rendezvous/rendezvous.h"
#include "transport/sockets/acceptor.h"
#include "transport/sockets/connector.h"
#include "transport/sockets/framed_socket.h"

namespace tutti {
namespace {

// How long after its own deadline a guest listens for rank 0 to say who is missing.
constexpr milliseconds kLastWord = 1s;
// How long rank 0 stays to tell those still to come of a rank that has left.
constexpr auto kTimeForLatecomers = 10s;

struct Request {
  int rank = 0;
  int size = 0;
  milliseconds patience{};
  std::string note;

  template <class Archive>
  void fields(Archive& archive) {
    archive(rank, size, patience, note);
  }
};

struct Reply {
  std::vector<std::string> notes;
  BootstrapError bootstrap_error;

  template <class Archive>
  void fields(Archive& archive) {
    archive(notes, bootstrap_error);
  }
};

class Host final : public Rendezvous {
 public:
  // A host that is no rank has a seat of rank -1, and learns the size from its first guest.
  Host(const BootstrapArgs& bootstrap, std::vector<Descriptor> listeners)
      : bootstrap_(bootstrap), reception_(std::in_place, std::move(listeners), bootstrap.secret) {}

  std::vector<std::string> exchange(const std::string& note) override {
    reply_ = {std::vector<std::string>(bootstrap_.size), {}};
    reply_.notes[0] = note;
    heard_.assign(bootstrap_.size, false);
    heard_[0] = bootstrap_.rank == 0;
    while (reply_.bootstrap_error.code < 0 && !absent().empty()) {
      if (!bootstrap_.deadline.is_over())
        listen();
      else
        give_up();
    }
    if (reception_ && reply_.bootstrap_error.code == static_cast<int32_t>(ErrorCode::peer_lost))
      tell_latecomers();
    // Free the port before any guest can go on to another connect at the same address.
    reception_.reset();
    guests_.remove_if([](const Guest& guest) { return guest.rank < 0; });
    answer();
    reply_.bootstrap_error.raise_if_set();
    return reply_.notes;
  }

 private:
  struct Guest {
    FramedSocket socket;
    int rank = -1;
  };

  std::vector<int> absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < bootstrap_.size; ++rank) {
      if (!heard_[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  // They would otherwise find nobody here, and blame rank 0.
  void tell_latecomers() {
    const BootstrapError cause = reply_.bootstrap_error;
    if (bootstrap_.rank == 0) bootstrap_.deadline.shorten_to(kTimeForLatecomers);
    while (!absent().empty() && !bootstrap_.deadline.is_over()) {
      guests_.remove_if([&](Guest& guest) {
        if (guest.rank >= 0) guest.socket.send(encode(Reply{{}, cause}));
        return guest.rank >= 0;
      });
      listen();
      reply_.bootstrap_error = cause;
    }
  }

  void give_up() {
    reply_.bootstrap_error = BootstrapError::of(bootstrap_, absent());
    if (reception_ && reception_->refused() > 0) {
      reply_.bootstrap_error.message +=
          fmt::format("; {} caller(s) were refused, as strangers or for another TUTTI_SECRET",
                      reception_->refused());
    }
  }

  void listen() {
    std::vector<pollfd> interests;
    if (reception_) reception_->add_interests(interests);
    for (const Guest& guest : guests_) interests.push_back(guest.socket.interest());
    poll_for(interests, std::min(bootstrap_.deadline.next_sleep(), Acceptor::kMaxSleep));
    if (reception_) {
      reception_->serve([&](Connection connection) {
        guests_.push_back({FramedSocket(std::move(connection), 2 * kMaxPayload)});
      });
    }
    guests_.remove_if([&](Guest& guest) { return !hear(guest); });
  }

  // False for a connection to drop.
  bool hear(Guest& guest) {
    const auto frame = guest.socket.receive();
    if (!frame) {
      if (!guest.socket.is_open() && guest.rank >= 0) {
        reply_.bootstrap_error = {
            static_cast<int32_t>(ErrorCode::peer_lost),
            fmt::format("rank {} left while the ranks were connecting", guest.rank),
            {guest.rank}};
      }
      return guest.socket.is_open();
    }
    Request request;
    try {
      request = decode<Request>(*frame);
    } catch (const Error&) {
      return false;
    }
    if (request.rank <= bootstrap_.rank || request.rank >= request.size || request.size > kMaxRanks)
      return false;
    if (bootstrap_.rank < 0 && !std::exchange(has_size_, true)) {
      bootstrap_.size = request.size;
      reply_.notes.resize(bootstrap_.size);
      heard_.resize(bootstrap_.size);
    }
    guest.rank = request.rank;
    if (request.size != bootstrap_.size) {
      reply_.bootstrap_error = BootstrapError::wrong_size(bootstrap_, request.rank, request.size);
    } else if (heard_[request.rank]) {
      reply_.bootstrap_error = {
          static_cast<int32_t>(ErrorCode::mismatch),
          fmt::format("two processes say that they are rank {}", request.rank),
          {request.rank}};
    } else {
      heard_[request.rank] = true;
      reply_.notes[request.rank] = request.note;
      bootstrap_.deadline.shorten_to(std::clamp(request.patience, 0ms, kMaxTimeout));
    }
    return true;
  }

  void answer() {
    const std::string frame = encode(reply_);
    const Countdown deadline(std::max(bootstrap_.deadline.left(), kLastWord));
    for (Guest& guest : guests_) {
      guest.socket.send(frame);
      while (!guest.socket.flush() && !deadline.is_over()) {
        pollfd interest = guest.socket.interest();
        poll_for({&interest, 1}, deadline.next_sleep());
      }
    }
  }

  BootstrapArgs bootstrap_;
  std::optional<Acceptor> reception_;
  std::list<Guest> guests_;
  Reply reply_;
  std::vector<bool> heard_;
  bool has_size_ = false;
};

class Visitor final : public Rendezvous {
 public:
  Visitor(const BootstrapArgs& bootstrap, const std::vector<Address>& addresses, bool invited)
      : bootstrap_(bootstrap), invited_(invited) {
    std::string reasons;
    for (auto pause = 1ms; !bootstrap.deadline.is_over(); pause = std::min(pause * 2, 100ms)) {
      try {
        for (Connector dial(addresses, bootstrap.secret, "rendezvous");
             !bootstrap.deadline.is_over(); dial.sleep(bootstrap.deadline.next_sleep())) {
          socket_ = FramedSocket(dial.advance(), kMaxGatheredBytes);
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
      std::this_thread::sleep_for(pause);
    }
    blame_host(ErrorCode::timeout,
               fmt::format("did not open the rendezvous at {} within {}, or has given it up{}",
                           addresses[0].describe(), describe(bootstrap.timeout), reasons));
  }

  std::vector<std::string> exchange(const std::string& note) override {
    socket_.send(
        encode(Request{bootstrap_.rank, bootstrap_.size, bootstrap_.deadline.left(), note}));
    const Countdown last_word(bootstrap_.deadline.left() + kLastWord);
    std::optional<std::string> frame;
    while (!(frame = socket_.receive())) {
      if (!socket_.is_open()) blame_host(ErrorCode::peer_lost, "closed the rendezvous");
      if (last_word.is_over())
        blame_host(ErrorCode::timeout, "did not answer within " + describe(bootstrap_.timeout));
      pollfd interest = socket_.interest();
      poll_for({&interest, 1}, last_word.next_sleep());
      socket_.flush();
    }
    const auto reply = decode<Reply>(*frame);
    reply.bootstrap_error.raise_if_set();
    if (std::ssize(reply.notes) != bootstrap_.size)
      fail(ErrorCode::system, "the rendezvous is not tutti's");
    return reply.notes;
  }

 private:
  [[noreturn]] void blame_host(ErrorCode code, const std::string& deed) const {
    if (invited_) fail(code, "the maker of the invitation {}", deed);
    throw Error(code, "rank 0 " + deed, {0});
  }

  BootstrapArgs bootstrap_;
  bool invited_;
  FramedSocket socket_;
};

}  // namespace

std::unique_ptr<Rendezvous> socket_rendezvous(const BootstrapArgs& bootstrap,
                                              const std::vector<Address>& addresses) {
  if (bootstrap.rank != 0) return std::make_unique<Visitor>(bootstrap, addresses, false);
  // A name can have addresses that this host lacks, such as ::1 where IPv6 is off.
  std::vector<Descriptor> listeners;
  std::string reason;
  for (const Address& address : addresses) {
    try {
      listeners.push_back(listen_at(address));
    } catch (const Error& error) {
      reason = message_of(error);
    }
  }
  if (listeners.empty()) fail(ErrorCode::system, "rank 0 hosts the rendezvous, but {}", reason);
  return std::make_unique<Host>(bootstrap, std::move(listeners));
}

void host_rendezvous(std::vector<Descriptor> listeners, const Key& secret, milliseconds timeout) {
  const auto host =
      std::make_shared<Host>(BootstrapArgs{-1, 1, timeout, secret}, std::move(listeners));
  start_thread([host] {
    try {
      while (true) host->exchange({});
    } catch (const std::exception&) {
      // The guests have left, or have been told why they did not meet.
    }
  }).detach();
}

std::unique_ptr<Rendezvous> visit_rendezvous(const BootstrapArgs& bootstrap,
                                             const std::vector<Address>& addresses) {
  return std::make_unique<Visitor>(bootstrap, addresses, true);
}

}  // namespace tutti
