#pragma once

#include "collective/routes/compressed_pipeline.h"
#include "collective/schedules/algorithms.h"
#include "collective/schedules/executor.h"

namespace tutti {

// One connection to each peer. Picks an algorithm for a call, and runs its schedule on chunks of a
// bounded size.
class Stripe final : public HostRoute {
 public:
  Stripe(std::unique_ptr<TransportSet> transports, Health& health, const Settings& settings,
         int rank, int ranks)
      : transports_(std::move(transports)),
        executor_(*transports_, health, rank, ranks),
        settings_(settings),
        rank_(rank) {}

  void run(const Call& call, const Plan& plan) override;
  TransportSet& transports() const { return *transports_; }

 private:
  void reduce_or_broadcast(const Call& call, const Plan& plan, const AlgorithmChoice& choice);
  void alltoall(const Call& call, const Plan& plan);
  std::byte* scratch(size_t bytes);

  std::unique_ptr<TransportSet> transports_;
  Executor executor_;
  CompressedPipeline compressed_{executor_};
  const Settings& settings_;
  int rank_;
  Schedule schedule_;
  std::vector<std::byte> scratch_;
};

}  // namespace tutti
