// Any layout: the data leaves through pinned chunks, and a host route does the collective.
//
// The caller's stream copies chunks out and back, and the progress thread works on those in
// between, so copies, network and reduction overlap. That thread makes no CUDA call: one could wait
// for the very stream that waits for the thread. Where the GPU is the faster at the additions, the
// host only carries the inputs, and a kernel folds each chunk.

#include <algorithm>

#include <tutti/cuda/grid.h>

#include "core/thresholds.h"
#include "cuda/same_gpu_threads.h"
#include "transport/topology/topology.h"

namespace tutti::cuda {
namespace {

class StagedRoute final : public DeviceRoute, private HostRoute, private Probe {
 public:
  explicit StagedRoute(const Setup& setup)
      : group_(setup.group),
        capacity_(std::max(tuning.staged_bytes, 2 * Geometry::kAlignment * group_.size())),
        blocks_(most_blocks(setup.device, setup.group.settings(), 1.0 / 8)),
        takes_turns_(processes_share_a_gpu(setup.sites)),
        by_card_(std::any_of(setup.sites.begin(), setup.sites.end(),
                             [](const Site& site) { return site.several_exits; })),
        siblings_(setup) {
    setup.together([&] {
      Mapping pages(kSlots * capacity_);
      Topology::of_this_host().place_near(pci_bus_id(setup.device), pages.data(), pages.size());
      chunks_.emplace(std::move(pages));
      marks_.emplace();
    });
    attachment_.emplace(*group_.health(), static_cast<Probe&>(*this));
  }
  ~StagedRoute() override { group_.progress().drain(); }

  // With several cards, `plan.pieces` may name a copy of the input for each.
  void enqueue(const Call& call, const Plan& plan, const Slot& slot) override {
    const Plan carried = folds_on_gpu(plan, group_.hosts().count(), takes_turns_, group_.settings())
                             ? unfolded(plan)
                             : plan;
    // First, since a full stream makes CUDA calls wait.
    group_.progress().submit(*this, call, carried);
    const Cut cut = cut_of(carried);
    for (size_t next = 0; next < cut.count + kSlots; ++next) {
      if (next >= kSlots)
        bring_back(call, plan, chunk_of(cut, next - kSlots, queued_), slot.stream);
      if (next < cut.count) copy_out(plan, chunk_of(cut, next, queued_), slot.stream);
    }
    queued_ += cut.count;
    slot.finish();
  }

 private:
  static constexpr size_t kSlots = 4;

  // Chunks are counted over all calls, from 1.
  struct Marks {
    alignas(64) uint64_t filled;   // From the stream. Publishes that chunk's input.
    alignas(64) uint64_t reduced;  // From the thread. Publishes its output.
  };

  struct Cut {
    const Plan& carried;  // What the host does.
    size_t piece;
    size_t count;
  };

  struct Chunk {
    uint64_t number;
    int stripe;
    Plan plan;  // The host's, on pinned memory.

    std::byte* in() const { return const_cast<std::byte*>(plan.in); }
    bool is_unfolded() const { return plan.omits_own; }
  };

  static bool is_alltoall(const Plan& plan) {
    return plan.from == Party::owner && plan.to == Party::owner;
  }
  int index_in(const Plan& plan) const { return plan.team.index_or(group_.rank()); }

  // Hands each rank the others' inputs for its part, which are no more bytes than partial sums.
  static Plan unfolded(Plan plan) {
    plan.from = Party::owner;
    plan.factor = 1;
    plan.omits_own = true;
    return plan;
  }

  // Into several chunks if the call is large enough, so that they overlap.
  Cut cut_of(const Plan& carried) const {
    const size_t parts = !carried.has_parts() ? 1 : (is_alltoall(carried) ? 2 : 1) * carried.ranks;
    const size_t piece =
        Geometry::piece_for(std::clamp(carried.bytes * parts / 8, capacity_ / 4, capacity_), parts);
    return {carried, piece, divide_up(carried.bytes, piece)};
  }

  // The host works in place, but for an alltoall.
  Chunk chunk_of(const Cut& cut, size_t index, uint64_t earlier) const {
    const uint64_t number = earlier + index + 1;
    const Geometry window = cut.carried.window(index * cut.piece, cut.piece);
    std::byte* data = chunks_->get() + number % kSlots * capacity_;
    const int own = index_in(cut.carried);
    return {number, static_cast<int>(index % group_.stripes()),
            is_alltoall(cut.carried)
                ? cut.carried.through(window, data, data + window.ranks * window.stride)
                : cut.carried.through(window, data + window.out_offset(own),
                                      data + window.in_offset(own))};
  }

  void copy_out(const Plan& plan, const Chunk& chunk, cudaStream_t stream) {
    const std::byte* in =
        plan.pieces.empty() ? plan.in : plan.pieces[chunk.stripe % plan.pieces.size()].data;
    const int own = index_in(plan);
    plan.for_each_input(own, chunk.plan, [&](size_t offset, size_t packed, size_t size, int part) {
      if (!chunk.is_unfolded()) return queue_copy(chunk.in() + packed, in + offset, size, stream);
      if (part == own && plan.factor == 1) return;
      queue_adjusted_copy(chunk.in() + packed, in + offset, size, {plan.reduction.type},
                          plan.factor, blocks_, stream);
    });
    Signals().write((*marks_)->filled, chunk.number).queue(stream);
    siblings_.count_one();
  }

  void bring_back(const Call& call, const Plan& plan, const Chunk& chunk, cudaStream_t stream) {
    siblings_.await(call, chunk.number);
    Signals().wait((*marks_)->reduced, chunk.number).queue(stream);
    if (chunk.is_unfolded()) return fold(plan, chunk, stream);
    const int own = index_in(plan);
    if (plan.from == Party::root && !plan.has_parts() && own == plan.root) return;
    plan.for_each_output(own, chunk.plan, [&](size_t offset, size_t packed, size_t size, int) {
      queue_copy(plan.out + offset, chunk.plan.out + packed, size, stream);
    });
  }

  // The kernel reads the others' parts where they arrived, which is sooner done than a copy first.
  void fold(const Plan& plan, const Chunk& chunk, cudaStream_t stream) const {
    const int own = index_in(plan);
    const size_t at = chunk.plan.skip - plan.skip;
    LocalFold fold{{}, plan.ranks, plan.ranks, 1, chunk.plan.bytes, plan.reduction, 1};
    for (int rank = 0; rank < plan.ranks; ++rank)
      fold.buffers[rank] = chunk.plan.out + chunk.plan.out_offset(rank);
    fold.buffers[own] = plan.factor == 1
                            ? const_cast<std::byte*>(plan.in) + plan.in_offset(own) + at
                            : chunk.in() + chunk.plan.in_offset(own);
    fold.buffers[plan.ranks] = plan.out + at;
    launch_fold(fold, blocks_for(fold.bytes, kTileBytes, blocks_), stream);
  }

  // On the progress thread.
  void run(const Call& call, const Plan& plan) override {
    const Cut cut = cut_of(plan);
    for (size_t index = 0; index < cut.count; ++index) {
      Chunk chunk = chunk_of(cut, index, reduced_);
      for (Backoff backoff(group_.health()->crowded()); read((*marks_)->filled) < chunk.number;) {
        group_.health()->check();
        std::this_thread::sleep_for(std::min(backoff.next() / 4, 1000us));
      }
      if (by_card_) chunk.plan.stripe = chunk.stripe;
      group_.run(call, chunk.plan);
      write((*marks_)->reduced, chunk.number);
    }
    reduced_ += cut.count;
  }

  // The thread's waits for other ranks speak for themselves.
  std::optional<Stall> stall() override { return std::nullopt; }
  void release() override { write((*marks_)->reduced, kReleased); }

  Group& group_;
  size_t capacity_;
  unsigned blocks_;  // Enough to keep PCIe busy.
  bool takes_turns_;
  bool by_card_;  // Whether a chunk keeps to the card of the GPU that it came from.
  uint64_t queued_ = 0;
  uint64_t reduced_ = 0;
  Siblings siblings_;
  std::optional<Pinned<std::byte>> chunks_;
  std::optional<Pinned<Marks>> marks_;
  std::optional<Attachment> attachment_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_staged_route(const Setup& setup) {
  return std::make_unique<StagedRoute>(setup);
}

}  // namespace tutti::cuda
