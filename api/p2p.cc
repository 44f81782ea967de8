// Sends and receives.

#include <memory_resource>

#include "api/impl.h"

namespace tutti {
namespace {

// A receive may not overlap anything else in the exchange; sends may overlap each other.
void check_overlaps(std::span<const Parcel> parcels, std::pmr::memory_resource& memory) {
  std::pmr::vector<const Parcel*> sorted(&memory);
  sorted.reserve(parcels.size());
  for (const Parcel& parcel : parcels) {
    if (parcel.bytes > 0) sorted.push_back(&parcel);
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const Parcel* a, const Parcel* b) { return std::less()(a->data, b->data); });
  const Parcel* furthest = nullptr;  // Of those so far, the one that ends last.
  for (const Parcel* next : sorted) {
    const bool overlaps =
        furthest != nullptr && overlap(furthest->data, furthest->bytes, next->data, next->bytes);
    if (overlaps && !(furthest->sending && next->sending)) {
      refuse("the receive from rank {} overlaps another buffer of the exchange",
             (next->sending ? furthest : next)->peer);
    }
    if (!overlaps || next->data + next->bytes > furthest->data + furthest->bytes) furthest = next;
  }
}

Errand errand_of(const Parcel& parcel) {
  return {parcel.bytes / size_of(parcel.type), parcel.peer, parcel.tag, parcel.type,
          static_cast<uint8_t>(parcel.sending)};
}

}  // namespace

Work Communicator::Impl::exchange(std::span<const Send> sends, std::span<const Receive> receives,
                                  const Options& options) {
  // Host messages do not take the lock: one thread may send while another waits in a receive.
  std::array<std::byte, 2 * kKiB> room;
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  std::pmr::vector<Parcel> parcels(&memory);
  parcels.reserve(sends.size() + receives.size());
  if (group_.health()->failed()) throw_failure();
  check_options(options);
  if (options.scale || options.function)
    refuse("a send or receive reduces nothing, and so takes no scale or function");
  std::optional<Location> location;
  const auto add = [&](bool sending, const ConstBuffer& buffer, int peer, int tag) {
    check_buffer(buffer, sending ? "in" : "out");
    if (sending || peer != any_source) check_rank(peer, group_.size(), "peer");
    if (tag < 0) refuse("tag is negative ({})", tag);
    if (buffer.count() > 0)
      check_location(location, cuda::locate(buffer.data(), options.stream), sending ? "in" : "out");
    parcels.push_back({sending, static_cast<std::byte*>(const_cast<void*>(buffer.data())),
                       buffer.bytes(), buffer.type(), peer, tag});
  };
  for (const auto& [out, peer, tag] : receives) add(false, out, peer, tag);
  for (const auto& [in, peer, tag] : sends) add(true, in, peer, tag);
  if (parcels.size() > 1) check_overlaps(parcels, memory);

  for (const Parcel& parcel : parcels) group_.health()->recorder().note(errand_of(parcel));
  const Span span(group_,
                  parcels.size() != 1 ? "exchange"
                  : sends.empty()     ? "recv"
                                      : "send",
                  [&] {
                    return parcels.size() == 1 ? describe(errand_of(parcels[0]))
                                               : fmt::format("{} sends, {} receives", sends.size(),
                                                             receives.size());
                  });
  try {
    if (!(location ? location->is_device() : options.stream.is_set())) {
      check_host_options(options);
      return post_.deliver(parcels, options.timeout, options.async);
    }
    for (const Parcel& parcel : parcels) {
      if (parcel.peer == any_source) refuse("peer is any_source, which needs a host buffer");
    }
    const auto lock = lock_calls();
    Call unused;
    settle_location(location, options, unused, true);
    engine_->vet_parcels(parcels);
    return engine_->exchange(parcels, options);
  } catch (...) {
    fail_unless_refused();
  }
}

// Only the two ranks of a pair know their count, so these are sends and receives.
void Communicator::Impl::vet_alltoallv_on_device(const Call& call, const Plan& plan) {
  parcels_.clear();
  for (int peer = 0; peer < group_.size(); ++peer) {
    const Range out = plan.out_part(peer);
    parcels_.push_back({true, const_cast<std::byte*>(plan.in) + plan.bounds[peer],
                        plan.part(peer).size, call.type, peer, -1});
    parcels_.push_back({false, plan.out + out.begin, out.size, call.type, peer, -1});
  }
  engine_->vet_parcels(parcels_);
}

Work Communicator::Impl::alltoallv_on_device(const Call& call, const Options& options) {
  for (Parcel& parcel : parcels_) parcel.tag = -2 - static_cast<int>(call.stamp >> 34);
  return engine_->exchange(parcels_, options);
}

}  // namespace tutti
