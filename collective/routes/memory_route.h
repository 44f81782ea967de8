#pragma once

#include <unistd.h>

#include "collective/plan.h"
#include "collective/routes/shm_slots.h"
#include "core/settings.h"

namespace tutti {

// Host buffers on one host: loads and stores on shared memory. Every reduction is one fold in rank
// order, so the result does not depend on which protocol ran.
class MemoryRoute final : public HostRoute {
 public:
  MemoryRoute(Mapping segment, int rank, const std::vector<int>& names, Health& health,
              Algorithm forced)
      : board_(std::move(segment), rank, names, health),
        rank_(rank),
        forced_(forced),
        sources_(names.size()),
        sinks_(names.size()) {}

  void run(const Call& call, const Plan& plan) override;

 private:
  // The bytes of an output that share a page with other data on some rank.
  struct Ends {
    Range head;
    Range tail;
  };
  // How long a failed rank waits for those at work on its buffers.
  static constexpr milliseconds kTimeToLeave = 50ms;

  void one_shot(const Call& call, const Plan& plan);
  void two_shot(const Call& call, const Plan& plan);
  void alltoallv(const Call& call, const Plan& plan);
  bool direct(const Call& call, const Plan& plan);
  std::optional<Ends> locate_buffers(const Call& call, const Plan& plan, bool spares_ends);
  void allreduce_in_place(const Plan& plan, const Ends& ends, std::byte* slot);
  void work_in_place(const Plan& plan);

  Board board_;
  int rank_;
  Algorithm forced_;
  size_t page_bytes_ = getpagesize();
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> sinks_;
};

}  // namespace tutti
