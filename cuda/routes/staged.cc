// Any layout: the data leaves through pinned chunks, and a host route does the collective.
//
// The caller's stream copies chunks out and back, and the progress thread works on those in
// between, so copies, network and reduction overlap. That thread makes no CUDA call: one could wait
// for the very stream that waits for the thread.

#include <algorithm>

#include "core/tuning.h"
#include "cuda/routes/siblings.h"
#include "transport/topology/topology.h"

namespace tutti::cuda {
namespace {

class StagedRoute final : public DeviceRoute, private HostRoute, private Probe {
 public:
  explicit StagedRoute(const Setup& setup)
      : group_(setup.group),
        capacity_(std::max(tuning.staged_bytes, 2 * Geometry::kAlignment * group_.size())),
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
    // First, since a full stream makes CUDA calls wait.
    group_.progress().submit(*this, call, plan);
    const Cut cut(plan, capacity_);
    for (size_t next = 0; next < cut.count + kSlots; ++next) {
      if (next >= kSlots) copy_back(call, plan, cut, next - kSlots, slot.stream);
      if (next < cut.count) copy_out(plan, cut, next, slot.stream);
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

  // How a call is cut into chunks: into several if it is large enough, so that they overlap.
  struct Cut {
    Cut(const Geometry& geometry, size_t capacity) {
      const size_t parts = geometry.has_parts() ? geometry.in_parts() + geometry.out_parts() : 1;
      piece = Geometry::piece_for(std::clamp(geometry.bytes * parts / 8, capacity / 4, capacity),
                                  parts);
      count = divide_up(geometry.bytes, piece);
      out_offset = geometry.has_parts() ? geometry.in_parts() * piece : 0;
    }
    size_t piece;
    size_t count;
    size_t out_offset;
  };

  std::byte* chunk(uint64_t number) const { return chunks_->get() + number % kSlots * capacity_; }

  void copy_out(const Plan& plan, const Cut& cut, size_t index, cudaStream_t stream) {
    const uint64_t number = queued_ + index + 1;
    const std::byte* in = plan.pieces.empty()
                              ? plan.in
                              : plan.pieces[index % group_.stripes() % plan.pieces.size()].data;
    plan.for_each_input(plan.team.index_or(group_.rank()),
                        plan.window(index * cut.piece, cut.piece),
                        [&](size_t offset, size_t packed, size_t size, int) {
                          queue_copy(chunk(number) + packed, in + offset, size, stream);
                        });
    Signals().write((*marks_)->filled, number).queue(stream);
    siblings_.count_one();
  }

  void copy_back(const Call& call, const Plan& plan, const Cut& cut, size_t index,
                 cudaStream_t stream) {
    const uint64_t number = queued_ + index + 1;
    siblings_.await(call, number);
    Signals().wait((*marks_)->reduced, number).queue(stream);
    if (plan.from == Party::root && !plan.has_parts() &&
        plan.team.index_or(group_.rank()) == plan.root)
      return;
    plan.for_each_output(
        plan.team.index_or(group_.rank()), plan.window(index * cut.piece, cut.piece),
        [&](size_t offset, size_t packed, size_t size, int) {
          queue_copy(plan.out + offset, chunk(number) + cut.out_offset + packed, size, stream);
        });
  }

  // On the progress thread.
  void run(const Call& call, const Plan& plan) override {
    const Cut cut(plan, capacity_);
    for (size_t index = 0; index < cut.count; ++index) {
      ++reduced_;
      for (Backoff backoff(group_.health()->crowded()); read((*marks_)->filled) < reduced_;) {
        group_.health()->check();
        std::this_thread::sleep_for(std::min(backoff.next() / 4, 1000us));
      }
      Plan part = plan.through(plan.window(index * cut.piece, cut.piece), chunk(reduced_),
                               chunk(reduced_) + cut.out_offset);
      if (by_card_) part.stripe = static_cast<int>(index % group_.stripes());
      group_.run(call, part);
      write((*marks_)->reduced, reduced_);
    }
  }

  // The thread's waits for other ranks speak for themselves.
  std::optional<Stall> stall() override { return std::nullopt; }
  void release() override { write((*marks_)->reduced, kReleased); }

  Group& group_;
  size_t capacity_;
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
