#include "cuda/setup/setup_context.h"

namespace tutti::cuda {

void SetupContext::on_all_ranks(const std::function<void()>& step) const {
  if (const auto error = attempt(step)) throw Unusable(*error);
}

std::vector<std::shared_ptr<DeviceMemory>> SetupContext::share(
    const std::shared_ptr<DeviceMemory>& own) const {
  Descriptor exported;
  on_all_ranks([&] { exported = own->export_descriptor(); });
  const std::vector<size_t> sizes = gather_all(own->size());
  std::vector<Descriptor> descriptors(host_comm.size());
  exchange_descriptors(exported,
                       [&](int rank, Descriptor theirs) { descriptors[rank] = std::move(theirs); });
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
