// Sends and receives through a FIFO of two slots for each channel, in the receiver's memory. The
// sender stores a chunk in a free slot, and publishes it with the slot's flag. The receiver copies
// the chunk out, and frees the slot by advancing the sender's `head`. With peer access, each rank
// polls only its own GPU's memory. Without, the FIFOs are in pinned host memory.

#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/poison.cuh"
#include "cuda/kernels/primitives/spin_guard.cuh"
#include "cuda/kernels/sendrecv.h"

namespace tutti::cuda {
namespace {

static_assert(SendRecvArgs::kMaxDirections <= kWarpSize,
              "one lane of a warp polls, schedules and signals each direction");
static_assert(sizeof(SendRecvArgs) + kMaxMessages * sizeof(MessageDesc) <= 32764,
              "the directions and the messages fit in CUDA's limit on a kernel's arguments");

// What a block copies in a round of a rank's message to itself: a tile for half of the warps.
constexpr size_t kOwnChunk = kWarps * kWarpSize * kCopyDepth * sizeof(uint4) / 2;

// One direction's work in a round: a copy, and then a signal to the peer. In shared memory.
struct ChunkOp {
  ReduceCopy op;
  std::byte* slot;  // `op` points to this entry.
  uint64_t* word;   // The peer's flag or head. Null if the direction is idle in this round.
  uint64_t value;   // Stored in `word` after the copy.
  bool publishes;   // That store must be a release.
};

// One thread's position in the messages of one direction, on this block's channel. A cursor that is
// not `active` has no messages.
class ChunkCursor {
 public:
  __device__ ChunkCursor(const SendRecvArgs& args, const MessageDesc* messages,
                         const Direction& direction, bool active)
      : direction_(direction),
        messages_(messages),
        own_(direction.own->channels[active ? blockIdx.x : 0]),
        message_(active ? direction.first : direction.end),
        first_chunk_(active ? __ldcg(&direction.state->chunks[blockIdx.x]) + 1 : 0),
        chunk_(first_chunk_),
        guard_(args, *args.directions[0].state, step()) {
    seek();
  }

  __device__ bool is_open() const { return message_ < direction_.end; }
  __device__ int message() const { return message_; }
  // The chunks taken in this launch.
  __device__ unsigned moved() const { return static_cast<unsigned>(chunk_ - first_chunk_); }

  // Whether the next chunk's slot is free, for a send, or filled, for a receive. The acquires order
  // the copy after the peer's signal. The right chunk with another hash means that the two ranks
  // disagree on the message.
  __device__ bool can_move() {
    if (direction_.sending)
      return system_atomic(own_.head).load(memory_order_acquire) + 2 >= chunk_;
    const uint64_t seen = system_atomic(own_.flags[chunk_ % 2]).load(memory_order_acquire);
    mismatched_ = seen != flag() && seen >> 32 == flag() >> 32;
    return seen == flag();
  }
  __device__ bool keep_waiting() { return guard_.keep_waiting(direction_.peer, mismatched_); }

  // Plans the next chunk's copy and signal, and advances past that chunk. Sends and receives share
  // one path, since their threads are lanes of one warp.
  __device__ void take_chunk(ChunkOp& chunk_op) {
    RecvFifo::ChannelState& theirs = direction_.theirs->channels[blockIdx.x];
    RecvFifo* fifo = direction_.sending ? direction_.theirs : direction_.own;
    chunk_op.slot = reinterpret_cast<std::byte*>(fifo + 1) +
                    (blockIdx.x * 2 + chunk_ % 2) * direction_.slot_bytes;
    const PtrList user = PtrList::user(messages_[message_].data + left_.begin);
    const PtrList slot = PtrList::one(&chunk_op.slot, 0);
    const size_t bytes = Range::clip(left_.size, 0, direction_.slot_bytes);
    chunk_op.op = {direction_.sending ? user : slot, direction_.sending ? slot : user, bytes};
    chunk_op.word = direction_.sending ? &theirs.flags[chunk_ % 2] : &theirs.head;
    chunk_op.value = direction_.sending ? flag() : chunk_;
    chunk_op.publishes = direction_.sending;

    direction_.state->chunks[blockIdx.x] = chunk_++;
    guard_.restart(step());
    left_ = {left_.begin + bytes, left_.size - bytes};
    if (left_.size > 0) return;
    ++message_;
    seek();
  }

 private:
  __device__ uint64_t flag() const { return chunk_ << 32 | messages_[message_].hash; }
  // For the StallWord, in which 0 means no stall. Its other fields may all be 0, so this sets a
  // bit.
  __device__ uint32_t step() const {
    return static_cast<uint32_t>(chunk_) | 1U << (StallWord::kStepBits - 1);
  }

  // Skips the messages that have no bytes on this channel. Channel 0 carries a chunk even of an
  // empty message, so that the ranks still compare its hash.
  __device__ void seek() {
    for (; is_open(); ++message_) {
      const size_t bytes = messages_[message_].bytes;
      const size_t each = direction_.channel_bytes_for(bytes);
      left_ = {blockIdx.x * each, Range::clip(bytes, blockIdx.x * each, each)};
      if (left_.size > 0 || blockIdx.x == 0) return;
    }
  }

  const Direction& direction_;
  const MessageDesc* messages_;
  RecvFifo::ChannelState& own_;
  int message_;
  uint64_t first_chunk_;
  uint64_t chunk_;
  SpinGuard guard_;
  Range left_;  // What remains of this channel's range of the message.
  bool mismatched_ = false;
};

// All lanes of the first warp call it. Polls until some direction can move a chunk, and returns
// whether this lane's can. Returns false in all lanes once all directions are finished, or one has
// given up. A block that is `busy` with a message to its own rank polls only once.
__device__ __forceinline__ bool poll(ChunkCursor& cursor, const Direction& direction, bool busy) {
  // A receive in place stays behind the send that reads the same bytes.
  const bool is_ahead =
      __shfl_sync(kWholeWarp, cursor.moved(), max(direction.wait_for_send, 0)) <= cursor.moved();
  const bool waits = cursor.is_open() && !(direction.wait_for_send >= 0 && is_ahead);
  while (true) {
    const bool ready = waits && cursor.can_move();
    if (__any_sync(kWholeWarp, waits && !ready && !cursor.keep_waiting())) return false;
    if (busy || __any_sync(kWholeWarp, ready) || !__any_sync(kWholeWarp, waits)) return ready;
  }
}

// Fills this channel's range of each unfinished receive with NaN. `first_open[i]` is the first
// unfinished message of direction i.
__device__ __noinline__ void poison_receives(const SendRecvArgs& args, const MessageDesc* messages,
                                             const int* first_open) {
  for (int i = 0; i < args.direction_count; ++i) {
    const Direction& direction = args.directions[i];
    for (int index = first_open[i]; index < direction.end && !direction.sending; ++index) {
      const MessageDesc& message = messages[index];
      const size_t each = direction.channel_bytes_for(message.bytes);
      if (message.has_floats)
        fill_with_nan(message.data + blockIdx.x * each,
                      Range::clip(message.bytes, blockIdx.x * each, each));
    }
  }
}

__device__ __forceinline__ void run_sendrecv(const SendRecvArgs& args,
                                             const MessageDesc* messages) {
  __shared__ ChunkOp chunk_ops[SendRecvArgs::kMaxDirections];
  const int directions = args.direction_count;
  const bool has_direction = threadIdx.x < directions;
  const Direction& direction = args.directions[has_direction ? threadIdx.x : 0];
  ChunkCursor cursor(args, messages, direction, has_direction && blockIdx.x < direction.channels);
  Range own = Range{0, args.own_bytes}.shard(blockIdx.x, gridDim.x, kGpuCacheLine);

  while (true) {
    const bool ready = threadIdx.x < kWarpSize && poll(cursor, direction, own.size > 0);
    if (ready) {
      cursor.take_chunk(chunk_ops[threadIdx.x]);
    } else if (has_direction) {
      chunk_ops[threadIdx.x].op.bytes = 0;
      chunk_ops[threadIdx.x].word = nullptr;
    }
    // Publishes `chunk_ops` to the block, and passes on what the polling lanes have acquired.
    if (__syncthreads_or(ready) == 0 && own.size == 0) break;

#pragma unroll 1
    for (WarpSchedule schedule(
             WarpSchedule::lane() < directions ? &chunk_ops[WarpSchedule::lane()].op : nullptr);
         schedule; ++schedule)
      copy(chunk_ops[schedule.op()].op, schedule.warp_index());
    if (const size_t bytes = Range::clip(own.size, 0, kOwnChunk)) {
      // From the last warp down, since the directions' copies start at the first warp.
      copy(
          {PtrList::user(args.own_from + own.begin), PtrList::user(args.own_to + own.begin), bytes},
          kWarps - 1 - threadIdx.x / kWarpSize);
      own = {own.begin + bytes, own.size - bytes};
    }

    // The second warp reads its signals before the barrier, after which the first warp overwrites
    // `chunk_ops`.
    const unsigned signalled = threadIdx.x - kWarpSize;
    uint64_t* word = signalled < directions ? chunk_ops[signalled].word : nullptr;
    const uint64_t value = word != nullptr ? chunk_ops[signalled].value : 0;
    const bool publishes = word != nullptr && chunk_ops[signalled].publishes;
    __syncthreads();  // Orders all warps' copies before the signals.
    // A sender's release publishes its chunk. A receiver needs no fence to free a slot: the block
    // has stored the slot's data elsewhere, so its loads are complete.
    if (publishes)
      system_atomic(*word).store(value, memory_order_release);
    else if (word != nullptr)
      system_atomic(*word).store(value, memory_order_relaxed);
  }
  __shared__ int first_open[SendRecvArgs::kMaxDirections];
  if (has_direction) first_open[threadIdx.x] = cursor.message();
  if (__syncthreads_or(cursor.is_open()) != 0) poison_receives(args, messages, first_open);
}

// A launch copies all its arguments, so short lists get a kernel with a short argument.
constexpr size_t kFewMessages = 16;

// A group of sends and receives. Block b serves channel b of every direction, in rounds:
//   1. lane i of the first warp polls direction i, until some direction has a chunk or a free slot;
//   2. all warps copy one chunk for each direction that is ready;
//   3. the second warp signals those peers, while the first warp polls again.
// A block never waits for one direction while another can move, so the order of the directions
// cannot deadlock it. If a wait is given up, the block fills its unfinished receives with NaN.
template <size_t Count>
TUTTI_KERNEL void tutti_sendrecv(const __grid_constant__ SendRecvArgs args,
                                 const __grid_constant__ Array<MessageDesc, Count> messages) {
  pdl_wait();
  run_sendrecv(args, messages.items);
  signal_completion(args, *args.directions[0].state);
}

template <size_t Count>
void launch_with(const SendRecvArgs& args, const MessageDesc* messages, unsigned blocks,
                 cudaStream_t stream) {
  launch<tutti_sendrecv<Count>>({blocks, true, args.writes_remotely}, stream, args,
                                *reinterpret_cast<const Array<MessageDesc, Count>*>(messages));
}

}  // namespace

void load_sendrecv_kernels() { load<tutti_sendrecv<kFewMessages>, tutti_sendrecv<kMaxMessages>>(); }

void launch_sendrecv(const SendRecvArgs& args, const MessageDesc* messages, unsigned blocks,
                     cudaStream_t stream) {
  if (args.directions[args.direction_count - 1].end <= kFewMessages)
    launch_with<kFewMessages>(args, messages, blocks, stream);
  else
    launch_with<kMaxMessages>(args, messages, blocks, stream);
}

}  // namespace tutti::cuda
