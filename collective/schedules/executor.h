#pragma once

// Runs any schedule over any transport, on the calling thread.
//
// Within a round all transfers progress together, without blocking. A plain receive lands in the
// work buffer. Data to be reduced lands in scratch memory, and is reduced a slice at a time, while
// the slice is still in the cache.
//
// On a zero-copy transport only the header of a large message goes in the stream, and its data is
// posted. A call that fails cancels what it has posted.

#include <array>
#include <vector>

#include "collective/health/waiter.h"
#include "collective/plan.h"
#include "collective/schedules/schedule.h"
#include "transport/posted_message.h"
#include "transport/transport_set.h"

namespace tutti {

class Executor {
 public:
  // Steps with `from_input` read `in`. All other reads, and all writes, use `work`.
  struct Buffers {
    const std::byte* in;
    std::byte* work;
    // If set, the parts in `work` are this far apart, while `in` has the plan's layout.
    size_t stride = 0;
  };

  // Work that touches none of a schedule's data, and is done while its transfers are under way.
  class Meanwhile {
   public:
    // Does a short piece of it. Returns false if none was left.
    virtual bool step() = 0;

   protected:
    ~Meanwhile() = default;
  };

  Executor(TransportSet& transports, Health& health, int rank, int ranks)
      : transports_(transports),
        health_(health),
        rank_(rank),
        busy_(2UL * ranks),
        posted_counts_(2UL * ranks) {}

  // `plan` gives the reduction, and maps the schedule's ranks to the group's. Some of `meanwhile`
  // may be left.
  void run(const Call& call, const Plan& plan, const Schedule& schedule, const Buffers& buffers,
           Meanwhile* meanwhile = nullptr);

 private:
  // Precedes each message. The receiver checks the first two fields against its own.
  struct Header {
    uint64_t signature;
    uint64_t total_bytes;
    uint64_t inputs;  // In an average of floats: how many ranks' inputs the data sums.
    // The kernel copies a message to the start of a page. After a header of under 32 bytes, the
    // data would lie at the slow distance that core/copy.h describes.
    std::array<uint64_t, 5> padding{};
  };
  // A step in progress.
  struct Transfer {
    const Step* step;
    int peer;  // In the group.
    std::byte* data;
    Range slice;  // The range of the message that is to be transferred next.
    Header header;
    size_t capacity;  // The bytes at `data`.
    ZeroCopyTransport* zero_copy;
    size_t moved = 0;                 // Bytes in the stream: of the header, and then of the data.
    PostedMessage* posted = nullptr;  // Carries the data in place of the stream.

    bool sends() const { return step->kind == Step::Kind::send; }
    size_t direction() const { return 2 * peer + (sends() ? 1 : 0); }
    size_t slice_end() const { return slice.begin + slice.size; }
    const std::byte* slice_data() const {
      return posted != nullptr ? posted->at(slice.begin) : data;
    }
    bool can_stream() const {
      return moved < sizeof header + (posted != nullptr ? 0 : slice_end());
    }
    bool has_streamed() const {
      return moved == sizeof header + (posted != nullptr ? 0 : step->range.size);
    }
    // The current slice has been transferred. For a reduce step, it must be reduced before the
    // next.
    bool is_full() const {
      return !can_stream() && (posted == nullptr || posted->bytes_moved() >= slice_end());
    }
    // Whether the posted data waits for the peer, and not for a reduction to make room.
    bool awaits_posted() const { return posted != nullptr && posted->is_waiting(); }
    bool done() const { return has_streamed() && (posted == nullptr || posted->done()); }
  };
  // The reduce steps of a round on one range, which form a single reduction.
  struct PendingReduce {
    const Step* step;
    const std::byte* own;
    std::byte* destination;
    Range operands;    // In `operands_`.
    bool is_deferred;  // Until the round ends, since a send reads the destination.
    bool done = false;
  };

  // In an average of floats: a range of the work buffer that holds the sum of `inputs` ranks'
  // inputs. The sum is stored divided by the next power of two, so that it neither overflows nor
  // underflows.
  struct PartialSum {
    Range range;
    uint32_t inputs;
  };

  uint32_t inputs_in(const Step& step) const;
  void begin_round(const Call& call, const Plan& plan, std::span<const Step> steps,
                   const Buffers& buffers);
  void assign_scratch(int own_index);
  void prepare_posted();
  void progress_round(const Call& call, const Plan& plan, Meanwhile* meanwhile);
  void arm(const Transfer& transfer, microseconds& sleep);
  bool advance(const Call& call, Transfer& transfer, Waiter& waiter);
  void check_header(const Call& call, const Transfer& transfer, Waiter& waiter);
  bool reduce_slice(const Plan& plan, PendingReduce& pending);

  TransportSet& transports_;
  Health& health_;
  int rank_;
  // These only grow, so that calls allocate nothing once warm.
  std::vector<Transfer> transfers_;
  std::vector<PostedMessage> posted_;
  std::vector<PendingReduce> reduces_;
  // The operands of each reduction, in rank order, with null for this rank's own data.
  std::vector<Transfer*> operands_;
  std::vector<std::byte> scratch_;
  std::vector<const std::byte*> sources_;
  std::vector<float> weights_;
  std::vector<PartialSum> partial_sums_;  // Of this schedule, the latest last.
  std::vector<pollfd> wakeups_;
  // For each peer and direction, the last sweep in which a message was left unfinished. Later
  // messages on that stream skip the sweep, which keeps them in order.
  std::vector<uint64_t> busy_;
  // For each peer and direction, how many messages have been posted. Both ends count alike.
  std::vector<uint64_t> posted_counts_;
  uint64_t sweep_ = 0;
};

}  // namespace tutti
