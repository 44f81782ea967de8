#include "collective/routes/network_route.h"

#include <algorithm>

#include "core/error.h"
#include "core/thresholds.h"

namespace tutti {

NetworkRoute::NetworkRoute(MakeMesh make_mesh, int most_stripes, int most_device_stripes,
                           std::shared_ptr<Health> health, const Settings& settings, int rank,
                           int ranks)
    : make_mesh_(std::move(make_mesh)),
      health_(std::move(health)),
      settings_(settings),
      rank_(rank),
      ranks_(ranks),
      most_device_stripes_(std::min(most_device_stripes, most_stripes)),
      strands_(most_stripes) {
  strand(0);
}

NetworkRoute::Strand& NetworkRoute::strand(size_t index) {
  Strand& found = strands_[index];
  if (found.stripe) return found;
  if (index > 0) found.helper = std::make_unique<Progress>(health_, nullptr, 1);
  found.stripe = std::make_unique<Stripe>(make_mesh_(static_cast<int>(index)), *health_, settings_,
                                          rank_, ranks_);
  return found;
}

void NetworkRoute::run(const Call& call, const Plan& plan) {
  // The user's function may not expect threads, and ranks know only their own uneven counts.
  const bool stays_whole =
      plan.function != nullptr || plan.out_bounds != nullptr || plan.stripe >= 0;
  const size_t most = call.on_device ? most_device_stripes_ : strands_.size();
  const size_t count = stays_whole ? 1 : std::min(plan.whole_bytes() / tuning.stripe_bytes, most);
  if (count <= 1) return strand(std::max(plan.stripe, 0)).stripe->run(call, plan);

  const auto part = [&](size_t index) {
    return plan.slice(Range{0, plan.bytes}.share(index, count, kCacheLine));
  };
  try {
    for (size_t index = 1; index < count; ++index)
      strand(index).helper->submit(*strand(index).stripe, call, part(index));
    strand(0).stripe->run(call, part(0));
  } catch (...) {
    health_->fail(current_error());  // Which makes the helpers let go of the buffers.
  }
  for (const Strand& one : strands_) {
    if (one.helper) one.helper->drain();
  }
  health_->check();
}

}  // namespace tutti
