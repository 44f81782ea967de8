#include "collective/host_regions.h"

#include "core/error.h"

namespace tutti {
namespace {

bool is_one_process(const HostComm& host_comm) {
  for (int peer = 0; peer < host_comm.size(); ++peer) {
    if (!host_comm.shares_process(peer)) return false;
  }
  return true;
}

}  // namespace

void allocate_host(const SetupSteps& steps, Region& region) {
  const auto map = [&](const Descriptor& segment) {
    const auto mapping = std::make_shared<Mapping>(segment);
    region.resources.push_back(mapping);
    return mapping->data();
  };
  Descriptor own;
  const auto error = steps.attempt([&] {
    own = create_segment(std::max<size_t>(region.bytes, 1));
    region.data = map(own);
  });
  if (error)
    throw Error(ErrorCode::invalid_argument, message_of(*error), error->ranks(),
                error->job_ranks());
  steps.host_comm.register_with_nics(region.data, region.bytes);
  if (!steps.host_comm.on_one_host()) return;
  region.peer_data.assign(steps.host_comm.size(), region.data);
  steps.exchange_descriptors(
      own, [&](int rank, const Descriptor& segment) { region.peer_data[rank] = map(segment); });
  region.among_threads = is_one_process(steps.host_comm);
}

void register_host(const SetupSteps& steps, Region& region) {
  steps.host_comm.register_with_nics(region.data, region.bytes);
  region.peer_data = steps.gather_all(region.data);
  region.among_threads = true;
  if (!is_one_process(steps.host_comm)) region.peer_data.clear();
}

}  // namespace tutti
