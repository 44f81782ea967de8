// Making the first communicator of a job.

#include <numeric>

#include "api/impl.h"
#include "transport/rendezvous/launcher.h"
#include "transport/sockets/descriptor.h"

namespace tutti {

Communicator Communicator::from_environment(const Config& config) {
  const LaunchInfo place = launch_info_from_environment();
  const auto open = [&](const BootstrapArgs& bootstrap) {
    if (!place.warning.empty()) Log{bootstrap.log, place.rank}(LogLevel::warn, "{}", place.warning);
    return place.open_bootstrap(bootstrap);
  };
  return Communicator(Impl::connect(place.rank, place.size, config, open));
}

Communicator Communicator::connect(int rank, int size, const std::string& rendezvous,
                                   const Config& config) {
  return Communicator(Impl::connect(rank, size, config, [&](const BootstrapArgs& bootstrap) {
    return open_rendezvous(bootstrap, rendezvous);
  }));
}

Communicator Communicator::connect(int rank, int size, Store& store, const Config& config) {
  return Communicator(Impl::connect(rank, size, config, [&](const BootstrapArgs& bootstrap) {
    return store_rendezvous(bootstrap, {std::shared_ptr<void>(), &store});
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
      rank, size, config,
      [&](const BootstrapArgs& bootstrap) { return allgather_rendezvous(bootstrap, allgather); }));
}

int detail::count_hosts(const Communicator& comm) {
  return comm.view().host_comm().hosts().count();
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::connect(
    int rank, int size, const Config& config,
    const std::function<std::unique_ptr<Rendezvous>(const BootstrapArgs&)>& open) {
  if (size < 1 || size > kMaxRanks) throw_invalid("size is {}; give 1 to {}", size, kMaxRanks);
  check_rank(rank, size, "rank");
  reserve_standard_streams();
  const Settings settings = read_settings(config);
  for (const std::string& name : rank == 0 ? unknown_variables() : std::vector<std::string>()) {
    Log{settings.log, rank}(LogLevel::warn, "{} is not a setting, and is ignored", in_quotes(name));
  }
  try {
    auto connecting = ProcessWaits::while_connecting();
    const BootstrapArgs bootstrap{rank, size, settings.timeout, Key().derive(settings.secret),
                                  settings.log};
    auto job = std::make_shared<Job>(bootstrap, *open(bootstrap), settings);
    connecting.reset();
    std::vector<int> everyone(size);
    std::iota(everyone.begin(), everyone.end(), 0);
    auto made = std::make_unique<Impl>(std::move(job), 1, everyone, everyone, settings.timeout);
    made->host_comm_.open(true);  // So that no rank leaves before all monitors are linked.
    if (rank == 0 && size > 1 && settings.table && made->host_comm_.tuning_rules().empty()) {
      made->host_comm_.log()(LogLevel::warn,
                             "the tuning table has no rule for {} ranks on {} host(s)", size,
                             made->host_comm_.hosts().count());
    }
    return made;
  } catch (...) {
    throw current_error();
  }
}

}  // namespace tutti
