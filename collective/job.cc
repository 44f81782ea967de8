#include "collective/job.h"

#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <map>

#include "core/wire.h"

namespace tutti {
namespace {

// What a rank says about itself. `terms` comes first, and stays first in every protocol version.
struct Introduction {
  std::string terms;
  std::string label;
  uint64_t process = 0;
  Address local;
  JobKey key{};
  cpu_set_t cores{};

  template <class Archive>
  void fields(Archive& archive) {
    archive(terms, label, process, local, key, cores);
  }
};

Introduction introduce(const Settings& settings, uint32_t protocol, const Address& local) {
  // Process IDs repeat between containers, and a random number survives a fork.
  static const uint64_t process = random_word();
  utsname system{};
  uname(&system);
  Introduction own{fmt::format("protocol={} {}", protocol, settings.shared()),
                   fmt::format("{}, pid {}", system.nodename, getpid()),
                   mix(process, getpid()),
                   local,
                   {random_word(), random_word()}};
  sched_getaffinity(0, sizeof own.cores, &own.cores);
  return own;
}

void require_same_terms(const std::vector<std::string>& notes) {
  std::map<std::string, std::vector<int>> sides;
  for (int rank = 0; rank < std::ssize(notes); ++rank)
    sides[decode<std::string>(notes[rank])].push_back(rank);
  if (sides.size() == 1) return;

  const auto majority =
      std::max_element(sides.begin(), sides.end(), [](const auto& a, const auto& b) {
        return std::pair(a.second.size(), -a.second[0]) < std::pair(b.second.size(), -b.second[0]);
      });
  std::string message = "ranks have different versions or settings";
  std::vector<int> minority;
  for (const auto& [terms, ranks] : sides) {
    message += fmt::format("\n  {}   {}", describe_ranks(ranks), terms);
    if (terms != majority->first) minority.insert(minority.end(), ranks.begin(), ranks.end());
  }
  std::sort(minority.begin(), minority.end());
  throw Error(ErrorCode::mismatch, message, minority);
}

}  // namespace

Job::Job(const Seat& seat, Rendezvous& rendezvous, Settings settings, uint32_t protocol)
    : settings_(std::move(settings)) {
  const auto notes =
      rendezvous.exchange(encode(introduce(settings_, protocol, switchboard_.contact().local)));
  require_same_terms(notes);
  const auto ranks = decode_each<Introduction>(notes);

  // A host goes by its lowest rank.
  int host = 0;
  while (host < seat.rank && !is_on_this_host(ranks[host].local)) ++host;
  const auto hosts = decode_each<int>(rendezvous.exchange(encode(host)));
  const bool one_host = std::count(hosts.begin(), hosts.end(), 0) == seat.size;
  if (!one_host && settings_.transport == TransportKind::shm) {
    refuse("the transport is shm, but the ranks are on several hosts");
  }
  const bool kept_apart = settings_.transport == TransportKind::tcp || settings_.make_transport;

  std::vector<Contact> contacts;
  std::vector<std::string> labels;
  std::vector<bool> on_this_host;
  cpu_set_t cores{};
  for (int rank = 0; rank < seat.size; ++rank) {
    members_.push_back({kept_apart ? rank : hosts[rank], ranks[rank].process});
    contacts.push_back({ranks[rank].local, {}});
    labels.push_back(ranks[rank].label);
    on_this_host.push_back(hosts[rank] == host);
    if (on_this_host.back()) CPU_OR(&cores, &cores, &ranks[rank].cores);
  }
  crowded_ = std::count(hosts.begin(), hosts.end(), host) > CPU_COUNT(&cores);
  if (!one_host || kept_apart) contacts = open_cards(rendezvous, one_host);
  switchboard_.join(seat.rank, ranks[0].key, std::move(contacts));
  if (seat.size > 1) monitor_.emplace(switchboard_, std::move(labels), on_this_host, seat.timeout);
}

std::vector<Contact> Job::open_cards(Rendezvous& rendezvous, bool one_host) {
  const std::vector<Interface> interfaces =
      one_host && settings_.interfaces.empty()
          ? std::vector{loopback_interface()}
          : choose_interfaces(settings_.interfaces, rendezvous.own_address());
  switchboard_.listen_on_cards(interfaces);
  auto contacts = decode_each<Contact>(rendezvous.exchange(encode(switchboard_.contact())));
  size_t common = interfaces.size();
  for (const Contact& contact : contacts) common = std::min(common, contact.cards.size());
  for (size_t card = 0; card < common; ++card) cards_.push_back(interfaces[card].name);
  return contacts;
}

}  // namespace tutti
