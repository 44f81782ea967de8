#include "cuda/kernels/dynamic.h"
#include "cuda/kernels/ll.cuh"
#include "cuda/kernels/primitives/loops.cuh"
#include "cuda/kernels/primitives/poison.cuh"

namespace tutti::cuda {
namespace {

// A rank's row of the table: its count for each rank, and then its two capacities.
constexpr int kInCapacity = kMaxLocalRanks;
constexpr int kOutCapacity = kMaxLocalRanks + 1;
constexpr int kColumns = kMaxLocalRanks + 2;
static_assert(kMaxLocalRanks * kColumns <= kThreads, "a thread carries one word of the table");

// One block's state, in shared memory. The slots are those of even steps.
struct DynamicState {
  int64_t table[kMaxLocalRanks][kColumns];
  size_t longest[kMaxLocalRanks];   // By source: the bytes of its longest part.
  std::byte* from[kMaxLocalRanks];  // By source: its slot in this rank's scratch memory.
  std::byte* to[kMaxLocalRanks];    // By target: this rank's slot in the target's scratch memory.
  ReduceCopy ops[2 * kMaxLocalRanks];  // Sends, then receives.
};

// One block's share of a call. All its threads make the same calls.
class DynamicBlock {
 public:
  __device__ DynamicBlock(const CollArgs& args, const Peers& peers, const DynamicArgs& dynamic,
                          BlockSync& sync, DynamicState& state)
      : args_(args),
        peers_(peers),
        dynamic_(dynamic),
        sync_(sync),
        state_(state),
        ranks_(args.shape.ranks),
        rank_(peers.rank) {}

  // Round i sends chunk i of this block's range of each part, and receives chunk i - 1. Returns
  // false if the call is given up, or if any rank's counts are wrong.
  __device__ __forceinline__ bool run() {
    read_own_row();
    __syncthreads();  // Publishes the row.
    if (sync_.has_given_up()) return false;
    for (unsigned round = 0, last_round = 1;; ++round) {
      if (threadIdx.x < ranks_) plan(round);
      __syncthreads();  // Publishes the operations. The barrier ends their use.
      if (round < last_round) sync_.begin_step();
      if (round == 0) send_row();
      const unsigned lane = WarpSchedule::lane();
#pragma unroll 1
      for (WarpSchedule schedule(lane < 2 * ranks_ ? state_.ops + lane : nullptr); schedule;
           ++schedule)
        copy(state_.ops[schedule.op()], schedule.warp_index());
      if (round == last_round) return true;
      if (!sync_.barrier()) return false;
      if (round > 0) continue;
      if (!receive_and_check_rows()) return false;
      last_round = count_rounds();
      if (blockIdx.x == 0 && threadIdx.x < ranks_ && !has_known_counts())
        dynamic_.out_counts[threadIdx.x] = state_.table[threadIdx.x][rank_];
    }
  }

 private:
  __device__ bool has_known_counts() const { return dynamic_.in_counts == nullptr; }
  // The word of the table that this thread carries.
  __device__ static int row() { return threadIdx.x / kColumns; }
  __device__ static int column() { return threadIdx.x % kColumns; }
  __device__ bool carries_word() const {
    return row() < ranks_ && row() != rank_ && (column() < ranks_ || column() >= kInCapacity);
  }

  __device__ void read_own_row() {
    const int index = threadIdx.x;
    if (index < ranks_) {
      state_.table[rank_][index] =
          has_known_counts() ? dynamic_.sent[index] : dynamic_.in_counts[index];
      state_.from[index] = sync_.simple_slot(rank_, index);
      state_.to[index] = sync_.simple_slot(index, rank_);
    }
    if (index == kInCapacity) state_.table[rank_][index] = dynamic_.in_bytes / dynamic_.element;
    if (index == kOutCapacity) state_.table[rank_][index] = dynamic_.out_bytes / dynamic_.element;
  }

  // As LL words, since any other data in those slots could pass for a later step's. The barrier
  // publishes them, so nobody polls.
  __device__ void send_row() const {
    if (!carries_word()) return;
    send_word(sync_.ll_slot(row(), rank_) + column(), state_.table[rank_][column()], sync_.flags());
  }

  __device__ CountsFault fault_of(int rank, bool as_source) const {
    using Kind = CountsFault::Kind;
    const int64_t* own = state_.table[rank];
    if (has_known_counts()) {
      const int64_t count = own[rank_];
      if (as_source || count == dynamic_.expected[rank]) return {};
      return {Kind::unpaired, rank, count, static_cast<uint64_t>(dynamic_.expected[rank])};
    }
    return as_source ? check_counts(own, ranks_, own[kInCapacity], Kind::past_input)
                     : check_counts(&state_.table[0][rank], ranks_, own[kOutCapacity],
                                    Kind::past_output, kColumns);
  }

  // Every block of every rank checks the whole table, so all come to the same verdict. With known
  // counts a rank checks only those that it receives.
  __device__ bool receive_and_check_rows() {
    if (carries_word())
      state_.table[row()][column()] = word_in(load_halves(sync_.ll_slot(rank_, row()) + column()));
    __syncthreads();
    const int rank = WarpSchedule::lane();
    const bool checks = rank < ranks_ && threadIdx.x < 2 * kWarpSize;
    if (threadIdx.x < ranks_) {
      int64_t most = 0;
      for (int target = 0; target < ranks_; ++target) most = max(most, state_.table[rank][target]);
      state_.longest[rank] = most * dynamic_.element;
    }
    if (__syncthreads_or(checks && fault_of(rank, threadIdx.x < kWarpSize)) == 0) return true;
    if (blockIdx.x == 0 && threadIdx.x == 0) report_first_fault();
    return false;
  }

  // A source's fault comes first, since it also makes its targets' counts wrong.
  __device__ void report_first_fault() const {
    CountsReport& report = args_.status->bad_counts;
    if (system_atomic(report.sequence).load(memory_order_relaxed) != 0) return;
    int index = 0;
    while (!fault_of(index % ranks_, index < ranks_)) ++index;
    report.rank = has_known_counts() ? rank_ : index % ranks_;
    report.fault = fault_of(index % ranks_, index < ranks_);
    system_atomic(report.sequence).store(args_.sequence, memory_order_release);
  }

  __device__ static Range range_of_block(size_t bytes) {
    return Range{0, bytes}.shard(blockIdx.x, gridDim.x, kWarpSize * sizeof(uint4));
  }

  // No block has more of any part than the first has of the longest.
  __device__ unsigned count_rounds() const {
    size_t longest = 1;
    for (int source = 0; source < ranks_; ++source) longest = max(longest, state_.longest[source]);
    const size_t most = Range{0, longest}.shard(0, gridDim.x, kWarpSize * sizeof(uint4)).size;
    return (most + peers_.simple_slot_bytes - 1) / peers_.simple_slot_bytes;
  }

  // Chunk `index` of this block's range of a part. `counts` has an entry for each part of the
  // buffer, `stride` apart.
  __device__ Range chunk(const int64_t* counts, int stride, int part, unsigned index) const {
    size_t before = 0;
    for (int earlier = 0; earlier < part; ++earlier) before += counts[earlier * stride];
    const Range range = range_of_block(counts[part * stride] * dynamic_.element);
    const size_t at = size_t{index} * peers_.simple_slot_bytes;
    return {before * dynamic_.element + range.begin + at,
            Range::clip(range.size, at, peers_.simple_slot_bytes)};
  }

  // Thread d plans the send to, and the receive from, the rank d places ahead. A round is planned
  // before its step begins. The first chunk goes with the counts, unless those are wrong.
  __device__ void plan(unsigned round) {
    const int peer = (rank_ + threadIdx.x) % ranks_;
    ReduceCopy& send = state_.ops[threadIdx.x];
    ReduceCopy& receive = state_.ops[ranks_ + threadIdx.x];
    send.bytes = receive.bytes = 0;
    if (round == 0 && fault_of(rank_, true)) return;
    if (peer != rank_) {
      const Range next = chunk(state_.table[rank_], 1, peer, round);
      send = {PtrList::user(args_.in + next.begin),
              PtrList::one(state_.to + peer, sync_.simple_offset(sync_.step() + 1)), next.size};
    }
    if (round == 0) return;
    const Range last = chunk(&state_.table[0][rank_], kColumns, peer, round - 1);
    const PtrList source =
        peer == rank_
            ? PtrList::user(args_.in + chunk(state_.table[rank_], 1, peer, round - 1).begin)
            : PtrList::one(state_.from + peer, sync_.simple_offset(sync_.step()));
    receive = {source, PtrList::user(args_.out + last.begin), last.size};
  }

  const CollArgs& args_;
  const Peers& peers_;
  const DynamicArgs& dynamic_;
  BlockSync& sync_;
  DynamicState& state_;
  int ranks_;
  int rank_;
};

// Each block:
//   1. sends every rank its counts and capacities, together with a first chunk of data;
//   2. after the barrier, checks all ranks' counts before it writes any output;
//   3. moves its range of each part, in as many steps as the longest part of any rank needs.
// A block that fails may not know its ranges, so it fills the whole output with NaN.
TUTTI_KERNEL void tutti_dynamic(const __grid_constant__ CollArgs args,
                                const __grid_constant__ Peers peers,
                                const __grid_constant__ DynamicArgs dynamic) {
  __shared__ DynamicState state;
  pdl_wait();
  BlockSync sync(args, peers);
  sync.finish(DynamicBlock(args, peers, dynamic, sync, state).run(), [&] {
    if (args.has_floats || dynamic.out_counts != nullptr)
      fill_with_nan(args.out, dynamic.out_bytes);
    if (threadIdx.x < args.shape.ranks && dynamic.out_counts != nullptr)
      dynamic.out_counts[threadIdx.x] = 0;
  });
}

}  // namespace

void load_dynamic_kernel() { load<tutti_dynamic>(); }

void launch_dynamic(const CollArgs& args, const Peers& peers, const DynamicArgs& dynamic,
                    cudaStream_t stream) {
  launch<tutti_dynamic>({peers.blocks, !args.is_long, !peers.on_one_gpu()}, stream, args, peers,
                        dynamic);
}

}  // namespace tutti::cuda
