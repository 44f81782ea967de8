#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <tutti/store.h>

#include "transport/socket.h"

namespace tutti {

// Who we are, and how long the ranks have to meet.
struct Seat {
  int rank;
  int size;
  milliseconds timeout;
  Deadline deadline = Clock::now() + timeout;
};

// Where the ranks meet before they have any other connection.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  // Every rank gives a note and gets all of them, in rank order. Throws `timeout`, naming the
  // absent ranks, at the seat's deadline.
  virtual std::vector<std::string> exchange(const std::string& note) = 0;
  // Our end of a connection that is known to reach the others.
  virtual std::optional<Address> own_address() const { return std::nullopt; }
};

// From "tcp://host:port" or "file:///directory".
std::unique_ptr<Rendezvous> open_rendezvous(const Seat& seat, const std::string& url);
std::unique_ptr<Rendezvous> tcp_rendezvous(const Seat& seat, const std::string& host, int port);
std::unique_ptr<Rendezvous> store_rendezvous(const Seat& seat, std::shared_ptr<Store> store);
std::unique_ptr<Rendezvous> pmix_rendezvous(const Seat& seat);
std::unique_ptr<Rendezvous> lone_rendezvous();

// Why the ranks did not meet, in a form that can be passed on to those that came.
struct Absence {
  int32_t code = -1;  // An ErrorCode, or -1 for none.
  std::string message;
  std::vector<int> ranks;

  static Absence of(const Seat& seat, std::vector<int> absent);
  static Absence wrong_size(const Seat& seat, int rank, int size);
  void raise_if_set() const;

  template <class Archive>
  void fields(Archive& archive) {
    archive(code, message, ranks);
  }
};

}  // namespace tutti
