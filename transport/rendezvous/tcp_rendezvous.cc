// Meeting at a TCP port. Rank 0 listens there, gathers the notes and sends them all back.

#include <cerrno>
#include <list>
#include <system_error>
#include <thread>

#include "core/types.h"
#include "core/wire.h"
#include "transport/framed_socket.h"
#include "transport/rendezvous/rendezvous.h"

namespace tutti {
namespace {

constexpr uint64_t kMagic = 0x7a76'2d69'7474'7574;  // "tutti-vz"
constexpr size_t kRequestLimit = 64 * kKiB;
constexpr size_t kReplyLimit = 256 * kMiB;
// How long after its own deadline a guest listens for rank 0 to say who is missing.
constexpr auto kGrace = 1s;

struct Request {
  uint64_t magic = kMagic;
  int rank = 0;
  int size = 0;
  milliseconds patience{};
  std::string note;

  template <class Archive>
  void fields(Archive& archive) {
    archive(magic, rank, size, patience, note);
  }
};

struct Reply {
  std::vector<std::string> notes;
  Absence absence;

  template <class Archive>
  void fields(Archive& archive) {
    archive(notes, absence);
  }
};

class Host final : public Rendezvous {
 public:
  Host(const Seat& seat, const std::vector<Address>& addresses, int port) : seat_(seat) {
    // A name can have addresses that this host lacks, such as ::1 where IPv6 is off.
    std::string reason;
    for (const Address& address : addresses) {
      try {
        listeners_.push_back(listen_on(address));
      } catch (const Error& error) {
        reason = message_of(error);
      }
    }
    if (listeners_.empty())
      fail(ErrorCode::system, "rank 0 hosts the rendezvous at port {}, but {}", port, reason);
  }

  std::optional<Address> own_address() const override { return own_address_; }

  std::vector<std::string> exchange(const std::string& note) override {
    reply_ = {std::vector<std::string>(seat_.size), {}};
    reply_.notes[0] = note;
    heard_.assign(seat_.size, false);
    heard_[0] = true;
    while (reply_.absence.code < 0 && !absent().empty()) {
      if (Clock::now() < seat_.deadline)
        listen();
      else
        reply_.absence = Absence::of(seat_, absent());
    }
    // Free the port before any guest can go on to another connect at the same address.
    listeners_.clear();
    guests_.remove_if([](const Guest& guest) { return guest.rank < 0; });
    answer();
    reply_.absence.raise_if_set();
    return reply_.notes;
  }

 private:
  struct Guest {
    FramedSocket socket;
    int rank = -1;
  };

  std::vector<int> absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < seat_.size; ++rank) {
      if (!heard_[rank]) ranks.push_back(rank);
    }
    return ranks;
  }

  void listen() {
    std::vector<pollfd> interests;
    for (const Descriptor& listener : listeners_) interests.push_back({listener.get(), POLLIN, 0});
    for (const Guest& guest : guests_) interests.push_back(guest.socket.interest());
    poll_for(interests, time_left(seat_.deadline));
    for (const Descriptor& listener : listeners_) {
      while (Descriptor socket = accept_from(listener)) {
        if (!own_address_ || own_address_->is_loopback()) own_address_ = Address::of(socket);
        guests_.push_back({FramedSocket(std::move(socket), kRequestLimit)});
      }
    }
    guests_.remove_if([&](Guest& guest) { return !hear(guest); });
  }

  // False for a connection to drop.
  bool hear(Guest& guest) {
    const auto frame = guest.socket.receive();
    if (!frame) {
      if (!guest.socket.is_open() && guest.rank >= 0) {
        reply_.absence = {static_cast<int32_t>(ErrorCode::peer_lost),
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
    if (request.magic != kMagic || request.rank <= 0 || request.rank >= request.size) return false;
    guest.rank = request.rank;
    if (request.size != seat_.size) {
      reply_.absence = Absence::wrong_size(seat_, request.rank, request.size);
    } else if (heard_[request.rank]) {
      reply_.absence = {static_cast<int32_t>(ErrorCode::mismatch),
                        fmt::format("two processes say that they are rank {}", request.rank),
                        {request.rank}};
    } else {
      heard_[request.rank] = true;
      reply_.notes[request.rank] = request.note;
      seat_.deadline = std::min(seat_.deadline,
                                Clock::now() + std::clamp(request.patience, 0ms, kLongestTimeout));
    }
    return true;
  }

  void answer() {
    const std::string frame = encode(reply_);
    const Deadline deadline = std::max(seat_.deadline, Clock::now() + kGrace);
    for (Guest& guest : guests_) {
      guest.socket.send(frame);
      while (!guest.socket.flush() && Clock::now() < deadline) {
        pollfd interest = guest.socket.interest();
        poll_for({&interest, 1}, time_left(deadline));
      }
    }
  }

  Seat seat_;
  std::vector<Descriptor> listeners_;
  std::list<Guest> guests_;
  std::optional<Address> own_address_;
  Reply reply_;
  std::vector<bool> heard_;
};

class Visitor final : public Rendezvous {
 public:
  Visitor(const Seat& seat, const std::vector<Address>& addresses, int port) : seat_(seat) {
    for (auto pause = 1ms;; pause = std::min(pause * 2, 100ms)) {
      int error = 0;
      for (const Address& address : addresses) {
        if (Descriptor socket = connect_to(address, std::min(seat.deadline, Clock::now() + 5s))) {
          own_address_ = Address::of(socket);
          socket_ = FramedSocket(std::move(socket), kReplyLimit);
          return;
        }
        error = errno;
      }
      if (Clock::now() >= seat.deadline) {
        throw Error(ErrorCode::timeout,
                    fmt::format("rank 0 did not open the rendezvous at {} port {} within {}: {}",
                                addresses.back().host(), port, describe(seat.timeout),
                                std::generic_category().message(error)),
                    {0});
      }
      std::this_thread::sleep_for(pause);
    }
  }

  std::optional<Address> own_address() const override { return own_address_; }

  std::vector<std::string> exchange(const std::string& note) override {
    socket_.send(encode(Request{kMagic, seat_.rank, seat_.size, time_left(seat_.deadline), note}));
    std::optional<std::string> frame;
    while (!(frame = socket_.receive())) {
      if (!socket_.is_open())
        throw Error(ErrorCode::peer_lost, "rank 0 closed the rendezvous", {0});
      if (Clock::now() > seat_.deadline + kGrace) Absence::of(seat_, {0}).raise_if_set();
      pollfd interest = socket_.interest();
      poll_for({&interest, 1}, time_left(seat_.deadline + kGrace));
      socket_.flush();
    }
    const auto reply = decode<Reply>(*frame);
    reply.absence.raise_if_set();
    if (std::ssize(reply.notes) != seat_.size)
      fail(ErrorCode::system, "the rendezvous is not tutti's");
    return reply.notes;
  }

 private:
  Seat seat_;
  FramedSocket socket_;
  Address own_address_;
};

}  // namespace

std::unique_ptr<Rendezvous> tcp_rendezvous(const Seat& seat, const std::string& host, int port) {
  const std::vector<Address> addresses = Address::resolve(host, port);
  if (seat.rank == 0) return std::make_unique<Host>(seat, addresses, port);
  return std::make_unique<Visitor>(seat, addresses, port);
}

}  // namespace tutti
