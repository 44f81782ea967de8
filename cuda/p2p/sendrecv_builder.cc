#include "cuda/p2p/sendrecv_builder.h"

#include <algorithm>

#include "cuda/same_gpu_threads.h"

namespace tutti::cuda {

void Manifest::clear() {
  exchange_.leg_count = 0;
  exchange_.own_bytes = 0;
  count_ = 0;
  blocks_ = 1;
}

void Manifest::add_leg(Channel& channel, std::span<const Parcel> parcels) {
  const Parcel& first = parcels[0];
  Leg leg = channel.leg().value();
  leg.sending = first.sending;
  leg.first = count_;
  Way way{&channel, first.peer, 0};
  for (const Parcel& parcel : parcels) {
    if (parcel.peer != first.peer || parcel.sending != first.sending) continue;
    messages_.at(count_++) = {parcel.data, parcel.bytes, hash_of(parcel), is_float(parcel.type)};
    const size_t each = leg.stretch_for(parcel.bytes);
    way.chunks += std::max<size_t>(divide_up(std::min(parcel.bytes, each), leg.slot_bytes), 1);
    blocks_ = std::max(blocks_, divide_up(parcel.bytes, each));
  }
  leg.end = count_;
  // Only an alltoallv in place has such a pair.
  for (int i = 0; i < exchange_.leg_count && first.bytes > 0 && !first.sending; ++i) {
    const Consignment& sent = messages_[exchange_.legs[i].first];
    if (ways_[i].peer == first.peer && sent.data == first.data && sent.bytes == first.bytes)
      leg.trails = static_cast<int8_t>(i);
  }
  ways_.at(exchange_.leg_count) = way;
  exchange_.legs[exchange_.leg_count++] = leg;
}

bool Manifest::add_own(const Parcel& send, const Parcel& receive) {
  if (empty() || exchange_.own_bytes > 0 || send.data == receive.data) return false;
  exchange_.own_from = send.data;
  exchange_.own_to = receive.data;
  exchange_.own_bytes = send.bytes;
  blocks_ = std::max(blocks_, divide_up(send.bytes, exchange_.legs[0].stretch_for(send.bytes)));
  return true;
}

void Manifest::launch(const Duty& duty, cudaStream_t stream) {
  static_cast<Duty&>(exchange_) = duty;
  size_t siblings = 0;
  for (int i = 0; i < exchange_.leg_count; ++i)
    siblings += exchange_.legs[i].sending && ways_[i].channel->is_to_sibling() ? 1 : 0;
  await_turn_among(siblings);
  launch_exchange(exchange_, messages_.data(), blocks_, stream);
  for (int i = 0; i < exchange_.leg_count; ++i)
    ways_[i].channel->count_chunks(exchange_.legs[i].sending, ways_[i].chunks);
}

std::optional<int> Manifest::find_laggard() const {
  for (int i = 0; i < exchange_.leg_count; ++i) {
    if (!ways_[i].channel->is_matched(exchange_.legs[i].sending, 0)) return ways_[i].peer;
  }
  return std::nullopt;
}

}  // namespace tutti::cuda
