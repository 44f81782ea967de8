#pragma once

#include "collective/schedules/algorithms.h"
#include "collective/schedules/executor.h"

namespace tutti {

// One stream to each peer. Picks a schedule for a call, and runs it on windows of a bounded size.
class Stripe final : public HostRoute {
 public:
  Stripe(std::unique_ptr<Mesh> mesh, Health& health, const Settings& settings, int rank, int ranks)
      : mesh_(std::move(mesh)),
        executor_(*mesh_, health, rank, ranks),
        settings_(settings),
        rank_(rank) {}

  void run(const Call& call, const Plan& plan) override;
  Mesh& mesh() const { return *mesh_; }

 private:
  void reduce_or_broadcast(const Call& call, const Plan& plan, const Recipe& recipe);
  void alltoall(const Call& call, const Plan& plan);
  std::byte* scratch(size_t bytes);

  std::unique_ptr<Mesh> mesh_;
  Executor executor_;
  const Settings& settings_;
  int rank_;
  Schedule schedule_;
  std::vector<std::byte> scratch_;
};

}  // namespace tutti
