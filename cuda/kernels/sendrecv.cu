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

constexpr size_t kOwnChunk = kWarps * kWarpSize * kCopyDepth * sizeof(uint4) / 2;

// One leg's work in a round. In shared memory.
struct ChunkOp {
  ReduceCopy op;
  std::byte* slot;
  uint64_t* word;  // Gets `value` afterwards, unless it is null.
  uint64_t value;
  bool publishes;
};

// One thread's way through the messages of one lane of one leg.
class ChunkCursor {
 public:
  __device__ ChunkCursor(const SendRecvArgs& args, const MessageDesc* messages,
                         const Direction& direction, bool active)
      : direction_(direction),
        messages_(messages),
        own_(direction.own->channels[active ? blockIdx.x : 0]),
        message_(active ? direction.first : direction.end),
        first_chunk_(active ? __ldcg(direction.sending ? &own_.sent : &own_.received) + 1 : 0),
        chunk_(first_chunk_),
        guard_(args, *args.directions[0].own, step()) {
    seek();
  }

  __device__ bool is_open() const { return message_ < direction_.end; }
  __device__ int message() const { return message_; }
  __device__ unsigned moved() const { return static_cast<unsigned>(chunk_ - first_chunk_); }

  __device__ bool can_move() {
    if (direction_.sending) return shared(own_.head).load(memory_order_acquire) + 2 >= chunk_;
    const uint64_t seen = shared(own_.flags[chunk_ % 2]).load(memory_order_acquire);
    mismatched_ = seen != flag() && seen >> 32 == flag() >> 32;
    return seen == flag();
  }
  __device__ bool keep_waiting() { return guard_.keep_waiting(direction_.peer, mismatched_); }

  __device__ void take_chunk(ChunkOp& chunk_op) {
    RecvFifo::ChannelState& theirs = direction_.theirs->channels[blockIdx.x];
    chunk_op.slot = reinterpret_cast<std::byte*>(
                        (direction_.sending ? direction_.theirs : direction_.own) + 1) +
                    (blockIdx.x * 2 + chunk_ % 2) * direction_.slot_bytes;
    const PtrList user = PtrList::user(messages_[message_].data + left_.begin);
    const PtrList slot = PtrList::one(&chunk_op.slot, 0);
    const size_t bytes = Range::clip(left_.size, 0, direction_.slot_bytes);
    chunk_op.op = {direction_.sending ? user : slot, direction_.sending ? slot : user, bytes};
    chunk_op.word = direction_.sending ? &theirs.flags[chunk_ % 2] : &theirs.head;
    chunk_op.value = direction_.sending ? flag() : chunk_;
    chunk_op.publishes = direction_.sending;

    (direction_.sending ? own_.sent : own_.received) = chunk_++;
    guard_.restart(step());
    left_ = {left_.begin + bytes, left_.size - bytes};
    if (left_.size > 0) return;
    ++message_;
    seek();
  }

 private:
  __device__ uint64_t flag() const { return chunk_ << 32 | messages_[message_].hash; }
  // Never 0, so that a stall is told from none.
  __device__ uint32_t step() const { return static_cast<uint32_t>(chunk_) | 0x4000; }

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
  Range left_;
  bool mismatched_ = false;
};

// The first warp calls it. Returns whether this thread's leg can move: none can once all are done,
// or one has given up. With `busy`, the block has other work, and this looks only once.
__device__ __forceinline__ bool poll(ChunkCursor& cursor, const Direction& direction, bool busy) {
  const bool is_ahead =
      __shfl_sync(kWholeWarp, cursor.moved(), max(direction.wait_for_send, 0)) <= cursor.moved();
  const bool waits = cursor.is_open() && !(direction.wait_for_send >= 0 && is_ahead);
  while (true) {
    const bool ready = waits && cursor.can_move();
    if (__any_sync(kWholeWarp, waits && !ready && !cursor.keep_waiting())) return false;
    if (busy || __any_sync(kWholeWarp, ready) || !__any_sync(kWholeWarp, waits)) return ready;
  }
}

// This block's stretch of the receives from `first_open[leg]` on.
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
  Range own = Range{0, args.own_bytes}.shard(blockIdx.x, gridDim.x, 128);

  while (true) {
    const bool ready = threadIdx.x < kWarpSize && poll(cursor, direction, own.size > 0);
    if (ready) {
      cursor.take_chunk(chunk_ops[threadIdx.x]);
    } else if (has_direction) {
      chunk_ops[threadIdx.x].op.bytes = 0;
      chunk_ops[threadIdx.x].word = nullptr;
    }
    if (__syncthreads_or(ready) == 0 && own.size == 0) break;

#pragma unroll 1
    for (WarpSchedule schedule(
             WarpSchedule::lane() < directions ? &chunk_ops[WarpSchedule::lane()].op : nullptr);
         schedule; ++schedule)
      copy(chunk_ops[schedule.op()].op, schedule.warp_index());
    if (const size_t bytes = Range::clip(own.size, 0, kOwnChunk)) {
      // From the last warp down, since the legs start at the first.
      copy(
          {PtrList::user(args.own_from + own.begin), PtrList::user(args.own_to + own.begin), bytes},
          kWarps - 1 - threadIdx.x / kWarpSize);
      own = {own.begin + bytes, own.size - bytes};
    }

    const unsigned told = threadIdx.x - kWarpSize;
    uint64_t* word = told < directions ? chunk_ops[told].word : nullptr;
    const uint64_t value = word != nullptr ? chunk_ops[told].value : 0;
    const bool publishes = word != nullptr && chunk_ops[told].publishes;
    __syncthreads();
    // To free a slot takes no fence: its data has been stored elsewhere, and so has been read.
    if (publishes)
      shared(*word).store(value, memory_order_release);
    else if (word != nullptr)
      shared(*word).store(value, memory_order_relaxed);
  }
  __shared__ int first_open[SendRecvArgs::kMaxDirections];
  if (has_direction) first_open[threadIdx.x] = cursor.message();
  if (__syncthreads_or(cursor.is_open()) != 0) poison_receives(args, messages, first_open);
}

// A short list is quicker to launch.
constexpr size_t kFewMessages = 16;

template <size_t Count>
TUTTI_KERNEL void tutti_sendrecv(const __grid_constant__ SendRecvArgs args,
                                 const __grid_constant__ Array<MessageDesc, Count> messages) {
  pdl_wait();
  run_sendrecv(args, messages.items);
  signal_completion(args, *args.directions[0].own);
}

template <size_t Count>
void launch_with(const SendRecvArgs& args, const MessageDesc* messages, unsigned blocks,
                 cudaStream_t stream) {
  launch<tutti_sendrecv<Count>>({blocks}, stream, args,
                                *reinterpret_cast<const Array<MessageDesc, Count>*>(messages));
}

}  // namespace

void load_sendrecv_kernels() { load(tutti_sendrecv<kFewMessages>, tutti_sendrecv<kMaxMessages>); }

void launch_sendrecv(const SendRecvArgs& args, const MessageDesc* messages, unsigned blocks,
                     cudaStream_t stream) {
  if (args.directions[args.direction_count - 1].end <= kFewMessages)
    launch_with<kFewMessages>(args, messages, blocks, stream);
  else
    launch_with<kMaxMessages>(args, messages, blocks, stream);
}

}  // namespace tutti::cuda
