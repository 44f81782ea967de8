#pragma once

#include "collective/progress.h"
#include "collective/routes/stripe.h"

namespace tutti {

// Host buffers over transports. A large call is cut into stripes, each with connections and a
// thread of its own, which are made when first needed.
class NetworkRoute final : public HostRoute {
 public:
  using MakeMesh = std::function<std::unique_ptr<Mesh>(int stripe)>;

  NetworkRoute(MakeMesh make_mesh, int most_stripes, int most_device_stripes,
               std::shared_ptr<Health> health, const Settings& settings, int rank, int ranks);

  void run(const Call& call, const Plan& plan) override;
  int most_stripes() const { return static_cast<int>(strands_.size()); }
  Mesh& first_mesh() const { return strands_[0].stripe->mesh(); }

 private:
  struct Strand {
    std::unique_ptr<Stripe> stripe;
    std::unique_ptr<Progress> helper;  // The first stripe runs on the caller's thread.
  };

  Strand& strand(size_t index);

  MakeMesh make_mesh_;
  std::shared_ptr<Health> health_;
  const Settings& settings_;
  int rank_;
  int ranks_;
  size_t most_device_stripes_;
  std::vector<Strand> strands_;
};

}  // namespace tutti
