#include "collective/host_regions.h"

#include "core/error.h"

namespace tutti {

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
  if (error) throw Error(ErrorCode::invalid_argument, message_of(*error), error->ranks());
  if (!group.on_one_host()) return;
  for (const Descriptor& segment : group.exchange_descriptors(call, own)) {
    region.views.push_back(segment ? map(segment) : region.data);
  }
}

void register_host(Group& group, const Call& call, Region& region) {
  region.views = group.gather_all(call, region.data);
  region.borrowed = true;
  for (int peer = 0; peer < group.size(); ++peer) {
    if (!group.shares_process(peer)) region.views.clear();
  }
}

}  // namespace tutti
