#include "transport/rendezvous/rendezvous.h"

#include <algorithm>
#include <sstream>

#include "core/settings.h"
#include "core/wire.h"
#include "transport/rendezvous/file_store.h"
#include "transport/sockets/interfaces.h"

namespace tutti {
namespace {

class SingleRankRendezvous final : public Rendezvous {
  std::vector<std::string> exchange(const std::string& payload) override { return {payload}; }
};

class AllgatherRendezvous final : public Rendezvous {
 public:
  AllgatherRendezvous(const BootstrapArgs& bootstrap, AllgatherFunction allgather)
      : bootstrap_(bootstrap), allgather_(std::move(allgather)) {}

  std::vector<std::string> exchange(const std::string& payload) override {
    // The allgather needs equal sizes, so gather the sizes first and pad to the largest.
    std::string block = encode(payload);
    const auto lengths = decode_each<size_t>(gather(encode(block.size())));
    block.resize(std::min(*std::max_element(lengths.begin(), lengths.end()), kMaxPayload));
    return decode_each<std::string>(gather(block));
  }

 private:
  std::vector<std::string> gather(const std::string& own) {
    std::string all(own.size() * bootstrap_.size, '\0');
    if (!allgather_(own.data(), all.data(), own.size(), bootstrap_.deadline.left())) {
      fail(ErrorCode::timeout, "not all of the {} ranks called connect within {}", bootstrap_.size,
           describe(bootstrap_.timeout));
    }
    std::vector<std::string> blocks(bootstrap_.size);
    for (size_t rank = 0; rank < blocks.size(); ++rank)
      blocks[rank] = all.substr(rank * own.size(), own.size());
    return blocks;
  }

  BootstrapArgs bootstrap_;
  AllgatherFunction allgather_;
};

constexpr std::string_view kInvitationScheme = "invitation://";
// With its terminator, an invitation fits in the 128 bytes of an ncclUniqueId.
constexpr size_t kMaxInvitationLength = 127;

std::unique_ptr<Rendezvous> open_invitation(BootstrapArgs bootstrap, const std::string& url) {
  const size_t at = url.find('@');
  if (at == std::string::npos || url.size() > kMaxInvitationLength)
    throw_invalid("the invitation is damaged");
  bootstrap.secret = bootstrap.secret.derive(url.substr(0, at));
  std::vector<Address> addresses;
  std::istringstream host_ports(url.substr(at + 1));
  for (std::string host_port; std::getline(host_ports, host_port, ',');) {
    const size_t colon = host_port.rfind(':');
    const int port =
        parse_integer("a port of the invitation", host_port.substr(colon + 1), 1, 65535);
    addresses.push_back(Address::resolve(host_port.substr(0, colon), port)[0]);
  }
  if (addresses.empty()) throw_invalid("the invitation is damaged");
  return invitation_rendezvous(bootstrap, addresses);
}

}  // namespace

std::string make_invitation(const Settings& settings) {
  const auto words = decode<std::array<uint64_t, 2>>(encode(Key::random()));
  const std::string head = fmt::format("{}{:016x}{:016x}", kInvitationScheme, words[0], words[1]);
  std::string url = head;
  std::vector<Descriptor> listeners;
  for (const Interface& nic : choose_interfaces(list_interfaces(), settings.interfaces).all) {
    for (const Address& address : nic.addresses) {
      Descriptor listener = listen_within(address, settings.ports);
      if (!listener) continue;
      const std::string host_port = fmt::format("{}{}:{}", listeners.empty() ? '@' : ',',
                                                address.host(), Address::of(listener).port());
      if (url.size() + host_port.size() > kMaxInvitationLength) continue;
      url += host_port;
      listeners.push_back(std::move(listener));
    }
  }
  if (listeners.empty()) fail(ErrorCode::system, "no interface has an address to listen at");
  serve_invitation(std::move(listeners), Key().derive(settings.secret).derive(head),
                   settings.timeout);
  return url;
}

std::unique_ptr<Rendezvous> allgather_rendezvous(const BootstrapArgs& bootstrap,
                                                 AllgatherFunction allgather) {
  return std::make_unique<AllgatherRendezvous>(bootstrap, std::move(allgather));
}

std::unique_ptr<Rendezvous> single_rank_rendezvous() {
  return std::make_unique<SingleRankRendezvous>();
}

std::unique_ptr<Rendezvous> open_rendezvous(const BootstrapArgs& bootstrap,
                                            const std::string& url) {
  if (url.starts_with(kInvitationScheme)) return open_invitation(bootstrap, url);
  if (url.starts_with("file:///")) {
    if (bootstrap.size == 1) return single_rank_rendezvous();
    return store_rendezvous(bootstrap, std::make_shared<FileStore>(url.substr(7)));
  }
  const size_t colon = url.rfind(':');
  const std::string_view before_port = std::string_view(url).substr(0, colon);
  // The last colon may belong to an IPv6 address that has no port, as in [::1] and ::1.
  const bool lacks_port =
      url.ends_with(']') || (before_port.ends_with(':') && !before_port.ends_with("::"));
  if (!url.starts_with("tcp://") || colon <= 6 || lacks_port) {
    throw_invalid("the rendezvous is {}; write tcp://host:port or file:///directory",
                  in_quotes(url));
  }
  std::string host = url.substr(6, colon - 6);
  if (host.front() == '[' && host.back() == ']') host = host.substr(1, host.size() - 2);
  const std::string port = url.substr(colon + 1, url.find('/', colon) - colon - 1);
  const int number = parse_integer("the port of the rendezvous", port, 1, 65535);
  if (bootstrap.size == 1) return single_rank_rendezvous();
  return tcp_rendezvous(bootstrap, host, number);
}

void require_usable_session(pid_t owner, bool interrupted) {
  if (owner == getpid() && !interrupted) return;
  fail(ErrorCode::unsupported,
       "{}, so it cannot connect through the launcher: set TUTTI_RENDEZVOUS to meet elsewhere",
       owner == getpid() ? "an earlier connect of this process failed half way"
                         : "this process was forked from one that has connected");
}

BootstrapError BootstrapError::timed_out(const BootstrapArgs& bootstrap, std::vector<int> absent) {
  std::string message = fmt::format("{} of {} did not connect within {}", describe_ranks(absent),
                                    bootstrap.size, describe(bootstrap.timeout));
  return {static_cast<int32_t>(ErrorCode::timeout), std::move(message), std::move(absent)};
}

BootstrapError BootstrapError::wrong_size(const BootstrapArgs& bootstrap, int rank, int size) {
  return {static_cast<int32_t>(ErrorCode::mismatch),
          fmt::format("ranks disagree on the size of the job: others say {}, rank {} says {}",
                      bootstrap.size, rank, size),
          {rank}};
}

BootstrapError BootstrapError::wrong_launch(int rank, const LaunchId& own,
                                            const LaunchId& rank_zero) {
  return {static_cast<int32_t>(ErrorCode::mismatch),
          fmt::format("rank {} is from {}, but the rank 0 at the rendezvous is from {}. End the "
                      "earlier launch, or give each its own TUTTI_RENDEZVOUS. To join launches on "
                      "purpose, number the ranks with TUTTI_RANK and TUTTI_SIZE",
                      rank, own.name, rank_zero.name),
          {rank}};
}

void BootstrapError::throw_if_set() const {
  if (code >= 0) throw Error(static_cast<ErrorCode>(code), message, ranks);
}

}  // namespace tutti
