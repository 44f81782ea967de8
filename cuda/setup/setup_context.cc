#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

void SetupContext::on_all_ranks(const std::function<void()>& step) const {
  if (const auto error = attempt(step)) throw Unusable(*error);
}

bool SetupContext::all_agree(bool own) const {
  const std::vector<uint8_t> all = gather_all<uint8_t>(own ? 1 : 0);
  return std::count(all.begin(), all.end(), 0) == 0;
}

std::vector<Descriptor> SetupContext::exchange_exports(const DeviceMemory& own) const {
  Descriptor exported;
  on_all_ranks([&] { exported = own.export_descriptor(); });
  std::vector<Descriptor> descriptors(host_comm.size());
  exchange_descriptors(exported,
                       [&](int rank, Descriptor theirs) { descriptors[rank] = std::move(theirs); });
  return descriptors;
}

void SetupContext::share_again(std::span<const std::shared_ptr<DeviceMemory>> all) const {
  DeviceMemory& own = *all[host_comm.rank()];
  on_all_ranks([&] {
    own.map_new();
    clear(own.data(), own.size());
  });
  const std::vector<Descriptor> descriptors = exchange_exports(own);
  on_all_ranks([&] {
    for (int rank = 0; rank < host_comm.size(); ++rank) {
      if (rank != host_comm.rank()) all[rank]->map_exported(descriptors[rank]);
    }
  });
}

std::vector<std::shared_ptr<DeviceMemory>> SetupContext::share(
    const std::shared_ptr<DeviceMemory>& own) const {
  const std::vector<size_t> sizes = gather_all(own->size());
  const std::vector<Descriptor> descriptors = exchange_exports(*own);
  std::vector<std::shared_ptr<DeviceMemory>> all;
  on_all_ranks([&] {
    for (int rank = 0; rank < host_comm.size(); ++rank) {
      all.push_back(rank == host_comm.rank()
                        ? own
                        : std::make_shared<DeviceMemory>(device, sizes[rank], descriptors[rank]));
    }
  });
  return all;
}

}  // namespace tutti::cuda
