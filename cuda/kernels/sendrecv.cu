// Block b serves lane b of every leg. It never waits for one leg while another can move, so no
// order of messages can deadlock it.
//
// Per round: a thread of the first warp polls for each leg, until some have a chunk or a free slot;
// all threads copy those chunks; the second warp tells the peers, while the first polls again.

#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"
#include "cuda/kernels/sendrecv.h"

namespace tutti::cuda {
namespace {

constexpr size_t kOwnChunk = kWarps * kLanes * kCopyDepth * sizeof(uint4) / 2;

// One leg's work in a round. In shared memory.
struct Chore {
  Move move;
  std::byte* slot;
  uint64_t* word;  // Gets `value` afterwards, unless it is null.
  uint64_t value;
  bool publishes;
};

// One thread's way through the messages of one lane of one leg.
class Walker {
 public:
  __device__ Walker(const Exchange& exchange, const Consignment* messages, const Leg& leg,
                    bool active)
      : leg_(leg),
        messages_(messages),
        own_(leg.own->lanes[active ? blockIdx.x : 0]),
        message_(active ? leg.first : leg.end),
        first_chunk_(active ? __ldcg(leg.sending ? &own_.sent : &own_.received) + 1 : 0),
        chunk_(first_chunk_),
        patience_(exchange, *exchange.legs[0].own, step()) {
    seek();
  }

  __device__ bool is_open() const { return message_ < leg_.end; }
  __device__ int message() const { return message_; }
  __device__ unsigned moved() const { return static_cast<unsigned>(chunk_ - first_chunk_); }

  __device__ bool can_move() {
    if (leg_.sending) return shared(own_.drained).load(memory_order_acquire) + 2 >= chunk_;
    const uint64_t seen = shared(own_.labels[chunk_ % 2]).load(memory_order_acquire);
    disputed_ = seen != label() && seen >> 32 == label() >> 32;
    return seen == label();
  }
  __device__ bool holds_on() { return patience_.holds(leg_.peer, disputed_); }

  __device__ void take_chunk(Chore& chore) {
    Inbox::Lane& theirs = leg_.theirs->lanes[blockIdx.x];
    chore.slot = reinterpret_cast<std::byte*>((leg_.sending ? leg_.theirs : leg_.own) + 1) +
                 (blockIdx.x * 2 + chunk_ % 2) * leg_.slot_bytes;
    const Ends user = Ends::user(messages_[message_].data + left_.begin);
    const Ends slot = Ends::one(&chore.slot, 0);
    const size_t bytes = Range::clip(left_.size, 0, leg_.slot_bytes);
    chore.move = {leg_.sending ? user : slot, leg_.sending ? slot : user, bytes};
    chore.word = leg_.sending ? &theirs.labels[chunk_ % 2] : &theirs.drained;
    chore.value = leg_.sending ? label() : chunk_;
    chore.publishes = leg_.sending;

    (leg_.sending ? own_.sent : own_.received) = chunk_++;
    patience_.restart(step());
    left_ = {left_.begin + bytes, left_.size - bytes};
    if (left_.size > 0) return;
    ++message_;
    seek();
  }

 private:
  __device__ uint64_t label() const { return chunk_ << 32 | messages_[message_].hash; }
  // Never 0, so that a stall is told from none.
  __device__ uint32_t step() const { return static_cast<uint32_t>(chunk_) | 0x4000; }

  __device__ void seek() {
    for (; is_open(); ++message_) {
      const size_t bytes = messages_[message_].bytes;
      const size_t each = leg_.stretch_for(bytes);
      left_ = {blockIdx.x * each, Range::clip(bytes, blockIdx.x * each, each)};
      if (left_.size > 0 || blockIdx.x == 0) return;
    }
  }

  const Leg& leg_;
  const Consignment* messages_;
  Inbox::Lane& own_;
  int message_;
  uint64_t first_chunk_;
  uint64_t chunk_;
  Patience patience_;
  Range left_;
  bool disputed_ = false;
};

// The first warp calls it. Returns whether this thread's leg can move: none can once all are done,
// or one has given up. With `busy`, the block has other work, and this looks only once.
__device__ __forceinline__ bool poll(Walker& walker, const Leg& leg, bool busy) {
  const bool is_ahead =
      __shfl_sync(kWholeWarp, walker.moved(), max(leg.trails, 0)) <= walker.moved();
  const bool waits = walker.is_open() && !(leg.trails >= 0 && is_ahead);
  while (true) {
    const bool ready = waits && walker.can_move();
    if (__any_sync(kWholeWarp, waits && !ready && !walker.holds_on())) return false;
    if (busy || __any_sync(kWholeWarp, ready) || !__any_sync(kWholeWarp, waits)) return ready;
  }
}

// This block's stretch of the receives from `first_open[leg]` on.
__device__ __noinline__ void poison_receives(const Exchange& exchange, const Consignment* messages,
                                             const int* first_open) {
  for (int i = 0; i < exchange.leg_count; ++i) {
    const Leg& leg = exchange.legs[i];
    for (int index = first_open[i]; index < leg.end && !leg.sending; ++index) {
      const Consignment& message = messages[index];
      const size_t each = leg.stretch_for(message.bytes);
      if (message.has_floats)
        fill_with_nan(message.data + blockIdx.x * each,
                      Range::clip(message.bytes, blockIdx.x * each, each));
    }
  }
}

__device__ __forceinline__ void run_exchange(const Exchange& exchange,
                                             const Consignment* messages) {
  __shared__ Chore chores[Exchange::kMostLegs];
  const int legs = exchange.leg_count;
  const bool has_leg = threadIdx.x < legs;
  const Leg& leg = exchange.legs[has_leg ? threadIdx.x : 0];
  Walker walker(exchange, messages, leg, has_leg && blockIdx.x < leg.lanes);
  Range own = Range{0, exchange.own_bytes}.share(blockIdx.x, gridDim.x, 128);

  while (true) {
    const bool ready = threadIdx.x < kLanes && poll(walker, leg, own.size > 0);
    if (ready) {
      walker.take_chunk(chores[threadIdx.x]);
    } else if (has_leg) {
      chores[threadIdx.x].move.bytes = 0;
      chores[threadIdx.x].word = nullptr;
    }
    if (__syncthreads_or(ready) == 0 && own.size == 0) break;

#pragma unroll 1
    for (Turns turns(Turns::lane() < legs ? &chores[Turns::lane()].move : nullptr); turns; ++turns)
      copy(chores[turns.move()].move, turns.turn());
    if (const size_t bytes = Range::clip(own.size, 0, kOwnChunk)) {
      // From the last warp down, since the legs start at the first.
      copy({Ends::user(exchange.own_from + own.begin), Ends::user(exchange.own_to + own.begin),
            bytes},
           kWarps - 1 - threadIdx.x / kLanes);
      own = {own.begin + bytes, own.size - bytes};
    }

    const unsigned told = threadIdx.x - kLanes;
    uint64_t* word = told < legs ? chores[told].word : nullptr;
    const uint64_t value = word != nullptr ? chores[told].value : 0;
    const bool publishes = word != nullptr && chores[told].publishes;
    __syncthreads();
    // To free a slot takes no fence: its data has been stored elsewhere, and so has been read.
    if (publishes)
      shared(*word).store(value, memory_order_release);
    else if (word != nullptr)
      shared(*word).store(value, memory_order_relaxed);
  }
  __shared__ int first_open[Exchange::kMostLegs];
  if (has_leg) first_open[threadIdx.x] = walker.message();
  if (__syncthreads_or(walker.is_open()) != 0) poison_receives(exchange, messages, first_open);
}

// A short list is quicker to launch.
constexpr size_t kFewConsignments = 16;

template <size_t Count>
TUTTI_KERNEL void tutti_exchange(const __grid_constant__ Exchange exchange,
                                 const __grid_constant__ Lanes<Consignment, Count> messages) {
  await_previous_kernel();
  run_exchange(exchange, messages.lane);
  hand_in_ticket(exchange, *exchange.legs[0].own);
}

template <size_t Count>
void launch_with(const Exchange& exchange, const Consignment* messages, unsigned blocks,
                 cudaStream_t stream) {
  launch<tutti_exchange<Count>>({blocks}, stream, exchange,
                                *reinterpret_cast<const Lanes<Consignment, Count>*>(messages));
}

}  // namespace

void load_exchange_kernels() {
  load(tutti_exchange<kFewConsignments>, tutti_exchange<kMostConsignments>);
}

void launch_exchange(const Exchange& exchange, const Consignment* messages, unsigned blocks,
                     cudaStream_t stream) {
  if (exchange.legs[exchange.leg_count - 1].end <= kFewConsignments)
    launch_with<kFewConsignments>(exchange, messages, blocks, stream);
  else
    launch_with<kMostConsignments>(exchange, messages, blocks, stream);
}

}  // namespace tutti::cuda
