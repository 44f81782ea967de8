#pragma once

#include <vector>

#include "collective/health/waiter.h"
#include "collective/plan.h"
#include "collective/schedules/schedule.h"
#include "transport/mesh.h"

namespace tutti {

// Runs any schedule over any transport.
class Executor {
 public:
  Executor(Mesh& mesh, Health& health, int rank, int ranks)
      : mesh_(mesh), health_(health), rank_(rank), busy_(2UL * ranks) {}

  // Sends read `from`; receives and reduces work on `to`. `plan` says how to fold.
  void run(const Call& call, const Plan& plan, const Schedule& schedule, const std::byte* from,
           std::byte* to);

 private:
  struct Header {
    uint64_t stamp;
    uint64_t label;
  };
  struct Transfer {
    const Step* step;
    Transport* transport;
    std::byte* data;
    Header header;
    size_t moved = 0;  // Of the header, then of the data.

    bool sends() const { return step->kind == Step::Kind::send; }
    bool done() const { return moved == sizeof header + step->range.size; }
  };

  void move_all(const Call& call);
  bool advance(const Call& call, Transfer& transfer, Waiter& waiter);
  void check_header(const Call& call, const Transfer& transfer, Waiter& waiter);
  void fold_arrivals(const Plan& plan, std::byte* to);

  Mesh& mesh_;
  Health& health_;
  int rank_;
  // These only grow, so that calls allocate nothing once warm.
  std::vector<Transfer> transfers_;
  std::vector<std::byte> arrivals_;
  std::vector<std::pair<int, const std::byte*>> terms_;
  std::vector<const std::byte*> sources_;
  std::vector<pollfd> wakeups_;
  std::vector<uint64_t>
      busy_;  // For each peer and direction, the last sweep that left it mid-message.
  uint64_t sweep_ = 0;
};

}  // namespace tutti
