#include "transport/rendezvous/rendezvous.h"

#include "core/error.h"
#include "core/settings.h"
#include "transport/rendezvous/file_store.h"

namespace tutti {
namespace {

class LoneRendezvous final : public Rendezvous {
  std::vector<std::string> exchange(const std::string& note) override { return {note}; }
};

}  // namespace

std::unique_ptr<Rendezvous> lone_rendezvous() { return std::make_unique<LoneRendezvous>(); }

std::unique_ptr<Rendezvous> open_rendezvous(const Seat& seat, const std::string& url) {
  if (url.starts_with("file:///")) {
    if (seat.size == 1) return lone_rendezvous();
    return store_rendezvous(seat, std::make_shared<FileStore>(url.substr(7)));
  }
  const size_t colon = url.rfind(':');
  if (!url.starts_with("tcp://") || colon <= 6 || url.back() == ']') {
    refuse("the rendezvous is {}; write tcp://host:port or file:///directory", in_quotes(url));
  }
  std::string host = url.substr(6, colon - 6);
  if (host.front() == '[' && host.back() == ']') host = host.substr(1, host.size() - 2);
  const std::string port = url.substr(colon + 1, url.find('/', colon) - colon - 1);
  const int number = parse_integer("the port of the rendezvous", port, 1, 65535);
  return seat.size == 1 ? lone_rendezvous() : tcp_rendezvous(seat, host, number);
}

Absence Absence::of(const Seat& seat, std::vector<int> absent) {
  std::string message = fmt::format("{} of {} did not connect within {}", describe_ranks(absent),
                                    seat.size, describe(seat.timeout));
  return {static_cast<int32_t>(ErrorCode::timeout), std::move(message), std::move(absent)};
}

Absence Absence::wrong_size(const Seat& seat, int rank, int size) {
  return {static_cast<int32_t>(ErrorCode::mismatch),
          fmt::format("ranks disagree on the size of the job: rank 0 says {}, rank {} says {}",
                      seat.size, rank, size),
          {rank}};
}

void Absence::raise_if_set() const {
  if (code >= 0) throw Error(static_cast<ErrorCode>(code), message, ranks);
}

}  // namespace tutti
