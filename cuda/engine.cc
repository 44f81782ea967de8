#include "cuda/engine.h"

#include <algorithm>

#include "collective/routes/multi_buffer.h"
#include "cuda/p2p/device_p2p.h"
#include "cuda/replicas.h"
#include "cuda/setup/peer_memory.h"

namespace tutti::cuda {
namespace {

class CudaEngine final : public Engine {
 public:
  CudaEngine(Group& group, Post& post) : group_(group), post_(post) {}

  void finish() override {
    if (!lane_) return;
    drained_ = lane_->finish();
    parts_->courier.stop();
  }

  void let_go() override {
    if (Lane* lane = shared_lane_) lane->drain();
  }

  ~CudaEngine() override {
    if (!lane_) return;
    if (!drained_) {
      // The GPU may yet touch this memory, so it is never given back.
      parts_.release()->lane = lane_;
      return;
    }
    parts_.reset();
    lane_->retire();
  }

  void vet(std::optional<int> device, StreamView stream, bool between_pairs) override {
    const bool agreed = lane_ && parts_->agreement;
    device_ = device ? *device : agreed ? parts_->agreement->home() : device_of_stream(stream);
    const DeviceScope scope(device_);
    if (!lane_) {
      const RelaxedCapture relaxed;
      lane_ = std::make_shared<Lane>(group_, device_);
      parts_ = std::make_unique<Parts>(group_, post_, *lane_);
      shared_lane_ = lane_.get();
    }
    const bool captured = lane_->vet(device_, stream);
    if (captured && !agreed && !between_pairs)
      fail(ErrorCode::unsupported,
           "the first device call sets up the GPUs, and cannot be captured in a graph: call "
           "prepare() first");
    if (between_pairs || !agreed || group_.size() == 1) return;

    const Agreement& agreement = *parts_->agreement;
    if (captured && agreement.kind != RouteKind::peer)
      fail(ErrorCode::unsupported, "the {} route cannot be captured in a graph",
           name(agreement.kind));
    if (device_ != agreement.home() && !agreement.leaves_from_anywhere) {
      refuse(
          "the buffer is on GPU {}, but this rank reaches the others from GPU {}: use a "
          "communicator for each GPU, or pass a replica on each",
          device_, agreement.home());
    }
  }

  Work run(const Call& call, const Plan& plan, const Options& options) override {
    return submit(call, options, [&](const Slot& slot) {
      if (call.collective != Collective::barrier) return enqueue(call, plan, slot);
      // Rather on the device: a copy within the host would make this thread wait for the stream.
      const auto& spare = parts_->agreement->spare;
      std::byte* token = spare ? spare->data() : reinterpret_cast<std::byte*>(&slot.status->token);
      enqueue(call, in_place_on(plan, token, 1), slot);
    });
  }

  Work run_batch(const Call& call, const Plan& plan, const Options& options) override {
    return submit(call, options, [&](const Slot& slot) {
      const auto& spare = parts_->agreement->spare;
      const bool packs = spare && device_ == parts_->agreement->home();
      const Packing limits{packs ? Budget::kPage / 2 : 0, Budget::kPage, Pack::kMostPieces,
                           Geometry::kAlignment};
      for_each_pack(plan.pieces, limits, [&](std::span<const Piece> pieces, size_t bytes) {
        if (pieces.size() == 1)
          return enqueue(call, in_place_on(plan, pieces[0].data, bytes), slot.without_ticket());
        enqueue_packed(call, in_place_on(plan, spare->data(), bytes), pieces,
                       slot.without_ticket());
      });
      slot.finish();
    });
  }

  void vet_parcels(std::span<const Parcel> parcels) override {
    parts_->courier.vet(parcels, device_);
  }

  Work exchange(std::span<const Parcel> parcels, const Options& options) override {
    const DeviceScope scope(device_);
    const milliseconds timeout = group_.health()->timeout_or_default(options.timeout);
    parts_->courier.connect(parcels, device_, timeout);
    return lane_->submit(device_, options.stream, blocks(options), [&](const Slot& slot) {
      parts_->courier.enqueue(parcels, device_, timeout, slot);
    });
  }

  void vet_replicas(std::span<const Placement> placements) override {
    if (!lane_ || !parts_->agreement) {
      std::vector<int> devices(placements.size());
      std::transform(placements.begin(), placements.end(), devices.begin(),
                     [](const Placement& one) { return one.device; });
      vet_devices(devices);
    }
    const Placement& lead = placements[Replicas::lead_of(
        placements, parts_->agreement ? parts_->agreement->home() : exits_[0])];
    for (const Placement& one : placements) {
      if (one.stream.is_set() && one.stream.get() == lead.stream.get() && one.device == lead.device)
        continue;
      const DeviceScope scope(one.device);
      lane_->vet(one.device, one.stream);
    }
    vet(lead.device, lead.stream, false);
  }

  Work run_replicas(const Call& call, const Plan& plan, std::span<const Placement> placements,
                    const Options& options) override {
    const DeviceScope scope(device_);
    agree(call);
    const bool waits =
        !options.async && std::any_of(placements.begin(), placements.end(),
                                      [](const Placement& one) { return !one.stream.is_set(); });
    const StreamView stream = placements[Replicas::lead_of(placements, device_)].stream;
    return lane_->submit(device_, stream, waits, [&](const Slot& slot) {
      parts_->replicas->enqueue(call, plan, placements, slot);
    });
  }

  void vet_devices(std::span<const int> devices) override {
    for (const int device : devices) require_device(device);
    const bool agreed = lane_ && parts_->agreement;
    if (!agreed) exits_ = find_exits(group_, {devices.begin(), devices.end()});
    const bool has_home = std::count(devices.begin(), devices.end(), exits_[0]) > 0;
    vet(has_home ? exits_[0] : devices[0], {}, false);
  }

  void prepare(const Call& call, std::span<const int> devices) override {
    for (const int device : devices) lane_->own_stream(device);
    if (parts_->agreement) group_.barrier(call);
    agree(call);
  }

  void allocate(const Call& call, Region& region) override {
    const DeviceScope scope(device_);
    const Agreement& agreement = agree(call);
    allocate_region(agreement.setup(group_, call, *lane_), agreement.reaches_peers(), region);
  }

  void register_memory(const Call& call, Region& region) override {
    const DeviceScope scope(device_);
    const Agreement& agreement = agree(call);
    register_region(agreement.setup(group_, call, *lane_), agreement.reaches_peers(), region);
  }

 private:
  // All that the GPU uses while a call runs.
  struct Parts {
    Parts(Group& group, Post& post, Lane& lane) : courier(group, post, lane) {}

    std::shared_ptr<Lane> lane;  // Only to keep it, once abandoned.
    Courier courier;
    std::optional<Agreement> agreement;
    std::optional<Replicas> replicas;
  };

  static bool blocks(const Options& options) { return !options.stream.is_set() && !options.async; }

  static int device_of_stream(StreamView stream) {
    int device = current_device();
    cudaStream_t handle = stream.get();
    if (handle != nullptr && handle != cudaStreamLegacy && handle != cudaStreamPerThread)
      TUTTI_CHECK(cudaStreamGetDevice(handle, &device));
    return device;
  }

  const Agreement& agree(const Call& call) {
    if (parts_->agreement) return *parts_->agreement;
    if (exits_.empty() || exits_[0] != device_) exits_ = find_exits(group_, {device_});
    const Agreement& agreement = parts_->agreement.emplace(group_, call, *lane_, exits_);
    parts_->replicas.emplace(group_, *lane_, agreement);
    blocks_ = most_blocks(device_, group_.settings(), 2);
    return agreement;
  }

  template <class Enqueue>
  Work submit(const Call& call, const Options& options, Enqueue enqueue) {
    const DeviceScope scope(device_);
    agree(call);
    return lane_->submit(device_, options.stream, blocks(options), enqueue);
  }

  void enqueue(const Call& call, const Plan& plan, const Slot& slot) {
    if (plan.route != RouteKind::automatic && !lane_->is_capturing())
      return parts_->agreement->tuned.at(plan.route)->enqueue(call, plan, slot);
    if (group_.size() > 1) return parts_->agreement->route->enqueue(call, plan, slot);
    queue_adjusted_copy(plan.out, plan.in, plan.bytes, plan.reduction, plan.factor, blocks_,
                        slot.stream);
    slot.finish();
  }

  void enqueue_packed(const Call& call, const Plan& packed, std::span<const Piece> pieces,
                      const Slot& slot) {
    Pack pack{};
    pack.packed = packed.out;
    for (uint32_t offset = 0; const Piece& piece : pieces) {
      pack.pieces[pack.count] = piece.data;
      pack.sizes[pack.count] = static_cast<uint32_t>(piece.bytes);
      pack.offsets[pack.count++] =
          std::exchange(offset, offset + round_up(piece.bytes, Geometry::kAlignment));
    }
    const unsigned blocks = std::min<size_t>(
        pack.count * divide_up(packed.bytes / pack.count + 1, kTileBytes), blocks_);
    launch_pack(pack, blocks, slot.stream);
    enqueue(call, packed, slot);
    pack.unpack = true;
    launch_pack(pack, blocks, slot.stream);
  }

  Group& group_;
  Post& post_;
  int device_ = 0;  // Of the call that was vetted last.
  std::vector<int> exits_;
  unsigned blocks_ = 1;
  bool drained_ = false;
  std::shared_ptr<Lane> lane_;
  std::atomic<Lane*> shared_lane_{nullptr};  // Publishes it to `let_go`.
  std::unique_ptr<Parts> parts_;
};

}  // namespace

std::unique_ptr<Engine> Engine::make(Group& group, Post& post) {
  return std::make_unique<CudaEngine>(group, post);
}

}  // namespace tutti::cuda
