#include "cuda/routes/route.h"

#include <algorithm>

#include <tutti/cuda/grid.h>

#include "core/thresholds.h"

namespace tutti::cuda {

void Setup::together(const std::function<void()>& step) const {
  if (const auto error = group.attempt(call, step)) throw Unusable(*error);
}

std::vector<std::shared_ptr<DeviceMemory>> Setup::share(
    const std::shared_ptr<DeviceMemory>& own) const {
  Descriptor exported;
  together([&] { exported = own->share(); });
  const std::vector<size_t> sizes = group.gather_all(call, own->size());
  std::vector<Descriptor> descriptors(group.size());
  group.exchange_descriptors(
      call, exported, [&](int rank, Descriptor theirs) { descriptors[rank] = std::move(theirs); });
  std::vector<std::shared_ptr<DeviceMemory>> all;
  together([&] {
    for (int rank = 0; rank < group.size(); ++rank) {
      all.push_back(rank == group.rank()
                        ? own
                        : std::make_shared<DeviceMemory>(device, sizes[rank], descriptors[rank]));
    }
  });
  return all;
}

bool is_long(size_t bytes) { return bytes >= tuning.long_kernel_bytes; }

Duty make_duty(const Call& call, const Slot& slot) {
  const auto patience = std::chrono::nanoseconds(call.timeout).count();
  return {call.sequence, slot.ticket, static_cast<uint64_t>(patience), slot.status};
}

Task make_task(const Call& call, const Plan& plan, const Slot& slot) {
  Task task{make_duty(call, slot),
            plan,
            {},
            plan.in,
            plan.out,
            plan.reduction,
            plan.factor,
            call.stamp,
            is_long(plan.bytes),
            is_float(call.type)};
  if (plan.bounds != nullptr) std::copy_n(plan.bounds, plan.ranks + 1, task.bounds);
  return task;
}

Views views_of(const Plan& plan) {
  Views views{};
  std::copy(plan.in_region->views.begin(), plan.in_region->views.end(), views.in);
  std::copy(plan.out_region->views.begin(), plan.out_region->views.end(), views.out);
  return views;
}

unsigned most_blocks(int device, const Settings& settings, double wanted) {
  int processors = 0;
  TUTTI_CHECK(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  const int blocks = std::max(1, static_cast<int>(processors * wanted));
  return settings.max_blocks > 0 ? std::min(blocks, settings.max_blocks) : blocks;
}

void queue_adjusted_copy(std::byte* to, const std::byte* from, size_t bytes,
                         const Reduction& reduction, double factor, unsigned blocks,
                         cudaStream_t stream) {
  if (factor == 1 && reduction.divisor == 1) return queue_copy(to, from, bytes, stream);
  launch_fold({{const_cast<std::byte*>(from), to}, 1, 1, 1, bytes, reduction, factor},
              blocks_for(bytes, kTileBytes, blocks), stream);
}

}  // namespace tutti::cuda
