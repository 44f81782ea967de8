#pragma once

#include <unistd.h>

#include "collective/routes/shm_slots.h"
#include "collective/routes/spans.h"
#include "core/settings.h"

namespace tutti {

// Host buffers on one host: loads and stores on shared memory. Every reduction adds in rank order,
// so the result does not depend on which protocol ran.
class MemoryRoute final : public HostRoute {
 public:
  MemoryRoute(Mapping segment, int rank, const std::vector<int>& comm_ranks, Health& health,
              Algorithm forced)
      : slots_(std::move(segment), rank, comm_ranks, health),
        rank_(rank),
        forced_(forced),
        sources_(comm_ranks.size()),
        sinks_(comm_ranks.size()) {}

  void run(const Call& call, const Plan& plan) override;
  bool run_unpacked(const Call& call, const Plan& plan,
                    std::span<const BufferRef> buffers) override;
  std::atomic<int>& failure_flag() const { return slots_.failure_flag(); }

 private:
  // The bytes of an output that share a page with other data on some rank.
  struct PartialPages {
    Range head;
    Range tail;
  };
  // How long a failed rank waits for those at work on its buffers.
  static constexpr milliseconds kTimeToEndAccess = 50ms;

  void one_shot(const Call& call, const Plan& plan);
  void pairwise_reduce(const Call& call, const Plan& plan);
  void pairwise_copy(const Call& call, const Plan& plan);
  template <class Spans>
  void two_shot(const Call& call, const Plan& plan, const Spans& spans);
  void alltoallv(const Call& call, const Plan& plan);
  bool zero_copy(const Call& call, const Plan& plan);
  std::optional<PartialPages> locate_buffers(const Call& call, const Plan& plan,
                                             bool spares_partial_pages);
  void zero_copy_allreduce(const Plan& plan, const PartialPages& partial_pages, std::byte* slot);
  void zero_copy_read(const Plan& plan);

  ShmSlots slots_;
  int rank_;
  Algorithm forced_;
  size_t page_bytes_ = getpagesize();
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> sinks_;
  BatchSpans batch_;
};

}  // namespace tutti
