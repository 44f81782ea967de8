// Making the first communicator of a job.

#include <numeric>

#include "api/impl.h"
#include "transport/rendezvous/launcher.h"

namespace tutti {

Communicator Communicator::from_environment(const Config& config) {
  const Placement place = placement_from_environment();
  return Communicator(Impl::connect(place.rank, place.size, config, place.meet));
}

Communicator Communicator::connect(int rank, int size, const std::string& rendezvous,
                                   const Config& config) {
  return Communicator(Impl::connect(
      rank, size, config, [&](const Seat& seat) { return open_rendezvous(seat, rendezvous); }));
}

Communicator Communicator::connect(int rank, int size, Store& store, const Config& config) {
  return Communicator(Impl::connect(rank, size, config, [&](const Seat& seat) {
    return store_rendezvous(seat, {std::shared_ptr<void>(), &store});
  }));
}

std::string Communicator::invite(const Config& config) try {
  return make_invitation(read_settings(config));
} catch (...) {
  throw current_error();
}

Communicator detail::connect_through(int rank, int size, const Allgather& allgather,
                                     const Config& config) {
  return Communicator(Communicator::Impl::connect(
      rank, size, config, [&](const Seat& seat) { return allgather_rendezvous(seat, allgather); }));
}

int detail::count_hosts(const Communicator& comm) { return comm.view().group().hosts().count(); }

std::unique_ptr<Communicator::Impl> Communicator::Impl::connect(
    int rank, int size, const Config& config,
    const std::function<std::unique_ptr<Rendezvous>(const Seat&)>& open) {
  if (size < 1 || size > kMaxRanks) refuse("size is {}; give 1 to {}", size, kMaxRanks);
  check_rank(rank, size, "rank");
  const Settings settings = read_settings(config);
  for (const std::string& name : rank == 0 ? unknown_variables() : std::vector<std::string>()) {
    Log{settings.log, rank}(LogLevel::warn, "{} is not a setting, and is ignored", in_quotes(name));
  }
  try {
    const Seat seat{rank, size, settings.timeout, Key().derive(settings.secret)};
    auto job = std::make_shared<Job>(seat, *open(seat), settings);
    std::vector<int> everyone(size);
    std::iota(everyone.begin(), everyone.end(), 0);
    auto made = std::make_unique<Impl>(std::move(job), 1, everyone, everyone);
    made->group_.open(true);  // So that no rank leaves before all monitors are linked.
    if (rank == 0 && size > 1 && settings.table && made->group_.choices().empty()) {
      made->group_.log()(LogLevel::warn, "the tuning table has no rule for {} ranks on {} host(s)",
                         size, made->group_.hosts().count());
    }
    return made;
  } catch (...) {
    throw current_error();
  }
}

}  // namespace tutti
