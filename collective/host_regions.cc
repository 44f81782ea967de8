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

void allocate_host(HostComm& host_comm, const Call& call, Region& region) {
  const auto map = [&](const Descriptor& segment) {
    const auto mapping = std::make_shared<Mapping>(segment);
    region.resources.push_back(mapping);
    return mapping->data();
  };
  Descriptor own;
  const auto error = host_comm.attempt(call, [&] {
    own = create_segment(std::max<size_t>(region.bytes, 1));
    region.data = map(own);
  });
  if (error)
    throw Error(ErrorCode::invalid_argument, message_of(*error), error->ranks(),
                error->job_ranks());
  if (!host_comm.on_one_host()) return;
  region.views.assign(host_comm.size(), region.data);
  host_comm.exchange_descriptors(
      call, own, [&](int rank, const Descriptor& segment) { region.views[rank] = map(segment); });
  region.among_threads = is_one_process(host_comm);
}

void register_host(HostComm& host_comm, const Call& call, Region& region) {
  region.views = host_comm.gather_all(call, region.data);
  region.among_threads = true;
  if (!is_one_process(host_comm)) region.views.clear();
}

}  // namespace tutti
