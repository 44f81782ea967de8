#include "collective/host_regions.h"

#include "core/error.h"

namespace tutti {
namespace {

bool is_one_process(const Group& group) {
  for (int peer = 0; peer < group.size(); ++peer) {
    if (!group.shares_process(peer)) return false;
  }
  return true;
}

}  // namespace

void allocate_host(Group& group, const Call& call, Region& region) {
  const auto map = [&](const Descriptor& segment) {
    const auto mapping = std::make_shared<Mapping>(segment);
    region.resources.push_back(mapping);
    return mapping->data();
  };
  Descriptor own;
  const auto error = group.attempt(call, [&] {
    own = create_segment(std::max<size_t>(region.bytes, 1));
    region.data = map(own);
  });
  if (error)
    throw Error(ErrorCode::invalid_argument, message_of(*error), error->ranks(),
                error->job_ranks());
  if (!group.on_one_host()) return;
  region.views.assign(group.size(), region.data);
  group.exchange_descriptors(
      call, own, [&](int rank, const Descriptor& segment) { region.views[rank] = map(segment); });
  region.among_threads = is_one_process(group);
}

void register_host(Group& group, const Call& call, Region& region) {
  region.views = group.gather_all(call, region.data);
  region.among_threads = true;
  if (!is_one_process(group)) region.views.clear();
}

}  // namespace tutti
