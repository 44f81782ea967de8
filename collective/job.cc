#include "collective/job.h"

#include <sched.h>
#include <sys/utsname.h>

#include <algorithm>
#include <atomic>
#include <fstream>
#include <map>

#include "core/thresholds.h"
#include "core/wire.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {
namespace {

// What a rank says about itself. `terms` comes first, and stays first in every protocol version.
struct Introduction {
  std::string terms;
  std::string label;
  uint64_t process = 0;
  Address local;
  Key seed;              // Rank 0's makes the job's key, with the secret.
  uint64_t machine = 0;  // The same in all containers on one kernel.
  bool has_rdma = false;
  cpu_set_t cores{};

  template <class Archive>
  void fields(Archive& archive) {
    archive(terms, label, process, local, seed, machine, has_rdma, cores);
  }
};

Introduction introduce(const Settings& settings, uint32_t protocol, const Address& local) {
  // Process IDs repeat between containers, and a random number survives a fork.
  static const uint64_t process = random_word();
  utsname system{};
  uname(&system);
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  Introduction own{fmt::format("protocol={} {}", protocol, settings.shared()),
                   fmt::format("{}, pid {}", system.nodename, getpid()),
                   mix(process, getpid()),
                   local,
                   Key::random(),
                   std::hash<std::string>()(boot),
                   has_rdma_card()};
  sched_getaffinity(0, sizeof own.cores, &own.cores);
  return own;
}

struct Whereabouts {
  int host = 0;        // Its lowest rank.
  std::string secret;  // Only a name for it.

  template <class Archive>
  void fields(Archive& archive) {
    archive(secret, host);
  }
};

struct Offer {
  Contact contact;
  Equipment equipment;

  template <class Archive>
  void fields(Archive& archive) {
    archive(contact, equipment);
  }
};

// Compares the text with which each note begins.
void require_same(const std::vector<std::string>& notes, const char* what) {
  std::map<std::string, std::vector<int>> sides;
  for (int rank = 0; rank < std::ssize(notes); ++rank)
    sides[decode<std::string>(notes[rank])].push_back(rank);
  if (sides.size() == 1) return;

  const auto majority =
      std::max_element(sides.begin(), sides.end(), [](const auto& a, const auto& b) {
        return std::pair(a.second.size(), -a.second[0]) < std::pair(b.second.size(), -b.second[0]);
      });
  std::string message = fmt::format("ranks have different {}", what);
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
  require_same(notes, "versions or settings");
  const auto ranks = decode_each<Introduction>(notes);
  const Introduction& own = ranks[seat.rank];
  if (!settings_.trace.empty())
    trace_.emplace(settings_.trace, seat.rank, own.label, Log{settings_.log, seat.rank});
  const Key key = seat.secret.derive(encode(ranks[0].seed));

  Whereabouts here{0, settings_.secret.empty()
                          ? "none"
                          : fmt::format("one, with the fingerprint {:04x}",
                                        decode<uint16_t>(encode(key.derive("fingerprint"))))};
  while (here.host < seat.rank && !is_on_this_host(ranks[here.host].local)) ++here.host;
  const auto answers = rendezvous.exchange(encode(here));
  require_same(answers, "secrets (TUTTI_SECRET)");
  const auto places = decode_each<Whereabouts>(answers);

  std::vector<Contact> contacts;
  std::vector<std::string> labels;
  std::vector<int> real_hosts;
  cpu_set_t cores{};
  int neighbours = 0;
  bool all_have_rdma = true;
  for (int rank = 0; rank < seat.size; ++rank) {
    const int host = settings_.keeps_ranks_apart() ? rank
                     : tuning.host_of != nullptr   ? tuning.host_of(rank)
                                                   : places[rank].host;
    members_.push_back({host, ranks[rank].process});
    seat_ += rank < seat.rank && places[rank].host == here.host ? 1 : 0;
    contacts.push_back({ranks[rank].local, {}});
    labels.push_back(ranks[rank].label);
    real_hosts.push_back(places[rank].host);
    all_have_rdma &= ranks[rank].has_rdma;
    if (ranks[rank].machine != own.machine) continue;
    CPU_OR(&cores, &cores, &ranks[rank].cores);
    ++neighbours;
  }
  crowded_ = neighbours > CPU_COUNT(&cores);
  const bool one_host = std::count(real_hosts.begin(), real_hosts.end(), here.host) == seat.size;
  if (!one_host && settings_.transport == TransportKind::shm)
    refuse("the transport is shm, but the ranks are on several hosts");
  if (std::any_of(members_.begin(), members_.end(),
                  [&](const Member& other) { return other.host != members_[0].host; })) {
    const int share = std::min(CPU_COUNT(&own.cores), CPU_COUNT(&cores) / neighbours);
    contacts = open_cards(rendezvous, one_host, {own.has_rdma, share}, all_have_rdma);
  }
  static std::atomic_flag warned;
  if (seat.rank == 0 && !fabric_.warning.empty() && !warned.test_and_set())
    Log{settings_.log, 0}(LogLevel::warn, "{}", fabric_.warning);
  switchboard_.join(seat.rank, key, std::move(contacts), settings_.tls, settings_.silence);
  if (seat.size > 1)
    monitor_.emplace(
        switchboard_,
        std::make_shared<JobLayout>(JobLayout{std::move(labels), std::move(real_hosts)}),
        settings_);
}

std::vector<Contact> Job::open_cards(Rendezvous& rendezvous, bool one_host, Equipment own,
                                     bool all_have_rdma) {
  const Interfaces interfaces = one_host && settings_.interfaces.empty()
                                    ? loopback_only()
                                    : choose_interfaces(list_interfaces(), settings_.interfaces);
  switchboard_.listen_on(interfaces, settings_.ports);
  for (size_t card = 0; card < interfaces.cards; ++card)
    cards_.push_back(interfaces.all[card].name);
  own.cards = static_cast<int>(cards_.size());
  if (wants_ucx(settings_, all_have_rdma)) own.ucx_obstacle = ucx_obstacle();

  std::vector<Contact> contacts;
  std::vector<Equipment> equipment;
  for (Offer& offer :
       decode_each<Offer>(rendezvous.exchange(encode(Offer{switchboard_.contact(), own})))) {
    contacts.push_back(std::move(offer.contact));
    equipment.push_back(std::move(offer.equipment));
  }
  fabric_ = choose_fabric(settings_, equipment);
  return contacts;
}

}  // namespace tutti
