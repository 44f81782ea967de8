#include "collective/routes/network_route.h"

#include <algorithm>

#include "core/error.h"
#include "core/thresholds.h"

namespace tutti {

NetworkRoute::NetworkRoute(MakeTransports make_transports, int max_stripes, int max_device_stripes,
                           std::shared_ptr<Health> health, const Settings& settings, int rank,
                           int ranks)
    : make_transports_(std::move(make_transports)),
      health_(std::move(health)),
      settings_(settings),
      rank_(rank),
      ranks_(ranks),
      max_device_stripes_(std::min(max_device_stripes, max_stripes)),
      workers_(max_stripes) {
  worker(0);
}

NetworkRoute::StripeWorker& NetworkRoute::worker(size_t index) {
  StripeWorker& found = workers_[index];
  if (found.stripe) return found;
  if (index > 0) found.helper = std::make_unique<Progress>(health_, nullptr, 1);
  found.stripe = std::make_unique<Stripe>(make_transports_(static_cast<int>(index)), *health_,
                                          settings_, rank_, ranks_);
  return found;
}

void NetworkRoute::run(const Call& call, const Plan& plan) {
  // The user's function may not expect threads, and ranks know only their own uneven counts.
  const bool stays_whole = plan.function != nullptr || plan.is_alltoallv() || plan.stripe >= 0;
  const size_t max_stripes = call.on_device ? max_device_stripes_ : workers_.size();
  const size_t count =
      stays_whole ? 1 : std::min(plan.whole_bytes() / thresholds.stripe_bytes, max_stripes);
  if (count <= 1) return worker(std::max(plan.stripe, 0)).stripe->run(call, plan);

  const auto part = [&](size_t index) {
    return plan.subrange(Range{0, plan.bytes}.shard(index, count, plan.cut_unit()));
  };
  try {
    for (size_t index = 1; index < count; ++index)
      worker(index).helper->submit(*worker(index).stripe, call, part(index));
    worker(0).stripe->run(call, part(0));
  } catch (...) {
    health_->fail(current_error());  // Which makes the helpers let go of the buffers.
  }
  for (const StripeWorker& one : workers_) {
    if (one.helper) one.helper->drain();
  }
  health_->check();
}

}  // namespace tutti
