// Making communicators.

#include <algorithm>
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

Communicator detail::connect_through(int rank, int size, const Allgather& allgather,
                                     const Config& config) {
  return Communicator(Communicator::Impl::connect(
      rank, size, config, [&](const Seat& seat) { return allgather_rendezvous(seat, allgather); }));
}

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
    return std::make_unique<Impl>(std::move(job), 1, everyone);
  } catch (...) {
    throw current_error();
  }
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::split(int color, int key) {
  struct Wish {
    int color;
    int key;
    int job_rank;
  };
  const auto describe = [](Call& call) { call.collective = Collective::split; };
  return issue({}, describe, [&](const Call& call) {
    std::vector<Wish> wishes = group_.gather_all(call, Wish{color, key, group_.job()->rank()});
    std::erase_if(wishes, [&](const Wish& wish) { return wish.color != color; });
    std::stable_sort(wishes.begin(), wishes.end(),
                     [](const Wish& a, const Wish& b) { return a.key < b.key; });
    std::vector<int> members(wishes.size());
    std::transform(wishes.begin(), wishes.end(), members.begin(),
                   [](const Wish& wish) { return wish.job_rank; });
    return std::make_unique<Impl>(group_.job(), mix(call.stamp, static_cast<uint64_t>(color)),
                                  members);
  });
}

std::unique_ptr<Communicator::Impl> Communicator::Impl::subgroup(const std::vector<int>& ranks) {
  check();
  std::vector<int> members;
  std::vector<bool> listed(group_.size());
  uint64_t list = group_.line_for(0);
  for (const int rank : ranks) {
    check_rank(rank, group_.size(), "an entry of ranks");
    if (listed[rank]) refuse("ranks lists rank {} twice", rank);
    listed[rank] = true;
    members.push_back(group_.job_ranks()[rank]);
    list = mix(list + 1, rank);
  }
  if (!listed[group_.rank()])
    refuse("ranks does not list this rank ({}); only the members call subgroup", group_.rank());

  std::unique_lock lock(mutex_);
  const uint64_t id = mix(list, ++subgroups_[list]);
  lock.unlock();
  try {
    auto made = std::make_unique<Impl>(group_.job(), id, members);
    made->barrier({});  // Nothing else has shown that all members came with this list.
    return made;
  } catch (...) {
    throw current_error();
  }
}

}  // namespace tutti
