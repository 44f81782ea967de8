#pragma once

#include <vector>

#include "collective/health/waiter.h"
#include "collective/plan.h"
#include "collective/schedules/schedule.h"
#include "transport/transport_set.h"

namespace tutti {

// Runs any schedule over any transport.
class Executor {
 public:
  // Fresh steps read `in`; all else reads and writes `work`.
  struct Buffers {
    const std::byte* in;
    std::byte* work;
    size_t stride = 0;  // If set, `work` has its parts so far apart, and `in` as the plan has them.
  };

  Executor(TransportSet& transports, Health& health, int rank, int ranks)
      : transports_(transports), health_(health), rank_(rank), busy_(2UL * ranks) {}

  // `plan` says how to fold, and who the schedule's ranks are.
  void run(const Call& call, const Plan& plan, const Schedule& schedule, const Buffers& buffers);

 private:
  struct Header {
    uint64_t signature;
    uint64_t total_bytes;
    uint64_t inputs;  // How many ranks' inputs the data is the sum of, in an average of floats.
  };
  struct Transfer {
    const Step* step;
    int peer;  // In the group.
    std::byte* data;
    Range slice;  // The bytes of the message that `data` stands for at present.
    Header header;
    size_t moved = 0;  // Of the header, then of the data.

    bool sends() const { return step->kind == Step::Kind::send; }
    bool is_full() const { return moved == sizeof header + slice.begin + slice.size; }
    bool done() const { return moved == sizeof header + step->range.size; }
  };
  // The reduces on one range. They arrive, and are folded, a slice at a time.
  struct PendingReduce {
    const Step* step;
    const std::byte* own;
    std::byte* destination;
    Range operands;    // In `operands_`.
    bool is_deferred;  // For the round's end, since a send reads the sink.
    bool done = false;
  };

  // A range of the work buffer that holds the sum of so many ranks' inputs. In an average of floats
  // it is stored divided by the next power of two, so that it neither overflows nor vanishes.
  struct PartialSum {
    Range range;
    uint32_t inputs;
  };

  uint32_t inputs_in(const Step& step) const;
  void begin_round(const Call& call, const Plan& plan, std::span<const Step> steps,
                   const Buffers& buffers);
  void assign_scratch(int own_index);
  void progress_round(const Call& call, const Plan& plan);
  bool advance(const Call& call, Transfer& transfer, Waiter& waiter);
  void check_header(const Call& call, const Transfer& transfer, Waiter& waiter);
  void reduce_slice(const Plan& plan, PendingReduce& pending);

  TransportSet& transports_;
  Health& health_;
  int rank_;
  // These only grow, so that calls allocate nothing once warm.
  std::vector<Transfer> transfers_;
  std::vector<PendingReduce> reduces_;
  std::vector<Transfer*> operands_;  // Of each fold in rank order, with null for this rank's own.
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> sources_;
  std::vector<float> weights_;
  std::vector<PartialSum> partial_sums_;  // Of this schedule, the latest last.
  std::vector<pollfd> wakeups_;
  // For each peer and direction, the last sweep that left it mid-message.
  std::vector<uint64_t> busy_;
  uint64_t sweep_ = 0;
};

}  // namespace tutti
