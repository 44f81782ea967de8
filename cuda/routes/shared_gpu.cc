// Several processes on one GPU. They take turns on it, so no kernel may wait for another's. Streams
// wait instead, which costs no turn, and rank 0's kernel does everybody's arithmetic.

#include <tutti/cuda/grid.h>

#include "core/thresholds.h"
#include "cuda/routes/route.h"

namespace tutti::cuda {
namespace {

class SharedGpuRoute final : public DeviceRoute, private Probe {
 public:
  explicit SharedGpuRoute(const Setup& setup)
      : group_(setup.group),
        rank_(setup.group.rank()),
        ranks_(setup.group.size()),
        capacity_(setup.scratch_bytes),
        tray_bytes_(tuning.tray_bytes * std::min(ranks_, 4)),
        blocks_(most_blocks(setup.device, setup.group.settings(), 2)) {
    Mapping pages =
        setup.group.share_segment(setup.call, sizeof(Lobby) + (ranks_ - 1) * tray_bytes_);
    std::shared_ptr<DeviceMemory> own;
    setup.together([&] {
      lobby_.emplace(std::move(pages));
      own = std::make_shared<DeviceMemory>(setup.device, rank_ == 0 ? sizeof(Control) : capacity_);
      if (rank_ != 0) return;
      load_service_kernel();
      const Stream& stream = setup.lane.own_stream(setup.device);
      TUTTI_CHECK(cudaMemsetAsync(own->data(), 0, sizeof(Control), stream.get()));
      stream.synchronize();
    });
    scratch_ = setup.share(own);
    setup.lane.note_shared(setup.device);
    attachment_.emplace(*setup.group.health(), static_cast<Probe&>(*this));
  }

  void enqueue(const Call& call, const Plan& plan, const Slot& slot) override {
    const bool direct = plan.in_region != nullptr;
    if (direct && plan.whole_bytes() > largest_) largest_ = plan.whole_bytes();
    // Ordinary memory passes through the scratch: in place if it can, else the output after the
    // input. A copy within the GPU takes a turn, which costs a small call more than its way through
    // a tray in host memory. The smallest copies take a turn either way.
    const size_t parts = plan.has_parts() ? plan.in_parts() + plan.out_parts() : 1;
    const bool on_trays =
        plan.bytes > kKiB && plan.bytes <= Geometry::piece_for(tray_bytes_, parts);
    const size_t piece =
        direct ? plan.bytes : Geometry::piece_for(on_trays ? tray_bytes_ : capacity_, parts);
    const size_t out_offset = plan.has_parts() ? plan.in_parts() * piece : 0;
    for (size_t at = 0; at < plan.bytes; at += piece) {
      const Slot part = at + piece < plan.bytes ? slot.without_ticket() : slot;
      const uint64_t step = ++steps_;
      leave_note(call, direct ? Mail{call.stamp, plan.in - plan.in_region->data,
                                     plan.out - plan.out_region->data, plan.factor}
                              : Mail{call.stamp, 0, static_cast<int64_t>(out_offset), plan.factor});
      if (rank_ == 0)
        serve(call, plan, part, {lobby_->get(), control(), step, at, direct ? 0 : piece}, on_trays);
      else if (direct)
        await_service(part, step);
      else
        pass_through(plan, plan.window(at, piece), scratch(rank_, on_trays), out_offset, part,
                     step);
    }
  }

 private:
  // Rank 0 works on its own buffers, so its scratch holds just this.
  Control* control() const { return reinterpret_cast<Control*>(scratch_[0]->data()); }
  std::byte* scratch(int rank, bool on_trays) const {
    return on_trays ? reinterpret_cast<std::byte*>(lobby_->get() + 1) + (rank - 1) * tray_bytes_
                    : scratch_[rank]->data();
  }

  void leave_note(const Call& call, const Mail& note) {
    for (Backoff backoff(true); read((*lobby_)->served[rank_].value) + Lobby::kNotes < steps_;) {
      std::this_thread::sleep_for(backoff.next());  // Until the note in this place has been read.
    }
    (*lobby_)->notes[steps_ % Lobby::kNotes][rank_] = note;
    write(sequences_[steps_ % Lobby::kNotes], call.sequence);
  }

  void serve(const Call& call, const Plan& plan, const Slot& slot, const Service& service,
             bool on_trays) {
    Signals signals;
    signals.write((*lobby_)->arrived[0].value, service.step);
    for (int rank = 1; rank < ranks_; ++rank)
      signals.wait((*lobby_)->arrived[rank].value, service.step);
    signals.queue(slot.stream);
    Views views{};
    for (int rank = 1; rank < ranks_; ++rank)
      views.in[rank] = views.out[rank] = scratch(rank, on_trays);
    launch_service(make_task(call, plan, slot), service,
                   service.piece == 0 ? views_of(plan) : views,
                   blocks_for(plan.bytes, kTileBytes, blocks_), slot.stream);
  }

  void await_service(const Slot& slot, uint64_t step) {
    Signals signals;
    signals.write((*lobby_)->arrived[rank_].value, step).wait((*lobby_)->served[rank_].value, step);
    if (slot.ticket != 0) signals.write(slot.status->done, slot.ticket);
    signals.queue(slot.stream);
  }

  void pass_through(const Plan& plan, const Geometry& window, std::byte* place, size_t out_offset,
                    const Slot& slot, uint64_t step) {
    plan.for_each_input(rank_, window, [&](size_t offset, size_t packed, size_t size, int) {
      queue_copy(place + packed, plan.in + offset, size, slot.stream);
    });
    await_service(slot.without_ticket(), step);
    if (plan.from != Party::root || plan.has_parts() || rank_ != plan.root) {
      plan.for_each_output(rank_, window, [&](size_t offset, size_t packed, size_t size, int) {
        queue_copy(plan.out + offset, place + out_offset + packed, size, slot.stream);
      });
    }
    slot.finish();
  }

  std::optional<Stall> stall() override {
    const Lobby& lobby = **lobby_;
    const uint64_t step = read(lobby.arrived[rank_].value);
    if (read(lobby.served[rank_].value) >= step) return std::nullopt;
    int late = ranks_ - 1;
    while (late > 0 && read(lobby.arrived[late].value) >= step) --late;
    if (late == rank_) return std::nullopt;  // All are here, and the kernel is at work.
    return Stall{read(sequences_[step % Lobby::kNotes]), step, group_.name_of(late)};
  }

  void warn_peers() override {
    write((*lobby_)->failed.value, 1);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }

  void release() override {
    Lobby& lobby = **lobby_;
    // A kernel that had started may be at work on this rank's buffers, unless rank 0 has died in
    // it.
    const bool is_being_served = read(lobby.serving.value) > read(lobby.served[rank_].value);
    if (is_being_served && since_failure_.look() < 300ms + 1ns * largest_.load()) return;
    write(lobby.served[rank_].value, kReleased);
    for (int rank = 1; rank < ranks_ && rank_ == 0; ++rank)
      write(lobby.arrived[rank].value, kReleased);
  }

  // A rank that has failed overwrites its scratch, which the kernel may yet have read.
  std::optional<Error> doubt() override {
    if (read((*lobby_)->failed.value) == 0) return std::nullopt;
    return Error(ErrorCode::peer_lost, "another rank on this GPU gave up");
  }

  const Group& group_;
  int rank_;
  int ranks_;
  size_t capacity_;
  size_t tray_bytes_;
  unsigned blocks_;
  uint64_t steps_ = 0;
  std::atomic<size_t> largest_{0};  // Of the calls on registered memory.
  RunningClock since_failure_;
  std::array<uint64_t, Lobby::kNotes> sequences_{};  // The call of each queued step.
  std::optional<Pinned<Lobby>> lobby_;
  std::vector<std::shared_ptr<DeviceMemory>> scratch_;
  std::optional<Attachment> attachment_;
};

}  // namespace

std::unique_ptr<DeviceRoute> make_shared_gpu_route(const Setup& setup) {
  return std::make_unique<SharedGpuRoute>(setup);
}

}  // namespace tutti::cuda
