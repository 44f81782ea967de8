#pragma once

#include "collective/progress.h"
#include "collective/routes/stripe.h"

namespace tutti {

// Host buffers over transports. A large call is cut into stripes, each with connections and a
// thread of its own, which are made when first needed.
class NetworkRoute final : public HostRoute {
 public:
  using MakeTransports = std::function<std::unique_ptr<TransportSet>(int stripe)>;

  NetworkRoute(MakeTransports make_transports, int max_stripes, int max_device_stripes,
               std::shared_ptr<Health> health, const Settings& settings, int rank, int ranks);

  void run(const Call& call, const Plan& plan) override;
  int max_stripes() const { return static_cast<int>(workers_.size()); }
  TransportSet& first_transports() const { return workers_[0].stripe->transports(); }

 private:
  struct StripeWorker {
    std::unique_ptr<Stripe> stripe;
    std::unique_ptr<Progress> helper;  // The first stripe runs on the caller's thread.
  };

  StripeWorker& worker(size_t index);

  MakeTransports make_transports_;
  std::shared_ptr<Health> health_;
  const Settings& settings_;
  int rank_;
  int ranks_;
  size_t max_device_stripes_;
  std::vector<StripeWorker> workers_;
};

}  // namespace tutti
