#pragma once

#include "collective/schedules/algorithms.h"
#include "collective/schedules/executor.h"

namespace tutti {

// Host buffers over transports: picks a schedule, and runs it on windows of a bounded size.
class NetworkRoute final : public HostRoute {
 public:
  NetworkRoute(Mesh& mesh, Health& health, const Settings& settings, int rank, int ranks)
      : executor_(mesh, health, rank, ranks), settings_(settings), rank_(rank) {}

  void run(const Call& call, const Plan& plan) override;

 private:
  void reduce_or_broadcast(const Call& call, const Plan& plan, const Recipe& recipe);
  void alltoall(const Call& call, const Plan& plan);
  std::byte* scratch(size_t bytes);

  Executor executor_;
  const Settings& settings_;
  int rank_;
  Schedule schedule_;
  std::vector<std::byte> scratch_;
};

}  // namespace tutti
