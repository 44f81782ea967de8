#include "cuda/p2p/device_p2p.h"

#include <algorithm>
#include <future>

#include "core/threads.h"
#include "cuda/routes/route.h"

namespace tutti::cuda {

void Courier::stop() {
  stopping_ = true;
  if (relay_.joinable()) relay_.join();
}

// Calls `visit(send, receive)` for this rank's messages to itself, in order.
template <class Visit>
void Courier::for_each_own_pair(std::span<const Parcel> parcels, Visit visit) const {
  const auto next = [&](auto from, bool sending) {
    return std::find_if(from, parcels.end(), [&](const Parcel& parcel) {
      return parcel.peer == group_.rank() && parcel.sending == sending;
    });
  };
  auto send = next(parcels.begin(), true);
  auto receive = next(parcels.begin(), false);
  for (; send != parcels.end() && receive != parcels.end();
       send = next(send + 1, true), receive = next(receive + 1, false)) {
    if (send->bytes != receive->bytes || send->type != receive->type || send->tag != receive->tag)
      break;
    visit(*send, *receive);
  }
  if (send != parcels.end() || receive != parcels.end()) {
    refuse(
        "peer is this rank itself: on the device, such a send needs its receive in the same "
        "exchange, with the same count, type and tag");
  }
}

void Courier::vet(std::span<const Parcel> parcels, int device) const {
  for_each_own_pair(parcels, [](const Parcel&, const Parcel&) {});
  if (parcels.size() > kMostConsignments && parcels[0].tag >= 0)
    refuse("the exchange has {} messages; on the device, the most is {}", parcels.size(),
           kMostConsignments);
  for (const Parcel& parcel : parcels) {
    if (parcel.peer == group_.rank()) continue;
    const auto found = channels_.find(parcel.peer);
    const bool is_new = found == channels_.end();
    const bool by_kernel = !is_new && found->second->leg();
    if (lane_.is_capturing() && !by_kernel) {
      fail(ErrorCode::unsupported, "a message to or from rank {} cannot be captured in a graph: {}",
           parcel.peer,
           is_new ? "the first sets up the pair, so make one before the capture"
                  : "that needs ranks whose kernels run at the same time, as on the peer route");
    }
    if (by_kernel && found->second->device() != device) {
      refuse(
          "the buffer is on GPU {}, but this rank reaches rank {} from GPU {}: use a communicator "
          "for each GPU",
          device, parcel.peer, found->second->device());
    }
  }
}

void Courier::connect(std::span<const Parcel> parcels, int device, milliseconds timeout) {
  // A thread for each new peer: they may come in any order, and one only after we have met another.
  std::map<int, std::future<std::unique_ptr<Channel>>> meetings;
  for (const Parcel& parcel : parcels) {
    if (parcel.peer == group_.rank() || channels_.contains(parcel.peer) ||
        meetings.contains(parcel.peer))
      continue;
    const auto on_this_host = [&](const auto& entry) { return group_.shares_host(entry.first); };
    const size_t pages = std::count_if(channels_.begin(), channels_.end(), on_this_host) +
                         std::count_if(meetings.begin(), meetings.end(), on_this_host);
    const bool has_room =
        (pages + 1) * Budget::kPage <= Budget(group_.settings().max_scratch_bytes).pairs;
    const BlockedSignals blocked;
    meetings[parcel.peer] = std::async(std::launch::async, [=, this, peer = parcel.peer] {
      const DeviceScope scope(device);
      return std::make_unique<Channel>(group_, post_, peer, device, has_room, timeout);
    });
  }
  for (auto& [peer, meeting] : meetings) {
    std::unique_ptr<Channel> channel = meeting.get();
    if (channel->is_relayed() && !relay_.joinable()) relay_ = start_thread([this] { relay(); });
    const std::lock_guard lock(mutex_);
    channels_[peer] = std::move(channel);
  }
  const milliseconds longest = lane_.note_message_timeout(timeout);
  for (const Parcel& parcel : parcels) {
    if (parcel.peer != group_.rank()) channels_.at(parcel.peer)->set_timeout(longest);
  }
}

void Courier::enqueue(std::span<const Parcel> parcels, int device, milliseconds timeout,
                      const Slot& slot) {
  sort(parcels, slot.stream);
  for_each_own_pair(parcels, [&](const Parcel& send, const Parcel& receive) {
    if (!manifest_.add_own(send, receive))
      queue_copy(receive.data, send.data, send.bytes, slot.stream);
  });
  // The kernel and each pipe get a stream, so that none holds up another. An alltoallv needs none:
  // all ranks queue it in the same turns, and in place it depends on that order.
  for (size_t i = manifest_.empty() ? 1 : 0; i < runs_.size() && parcels[0].tag >= 0; ++i) {
    runs_[i].stream = streams_.try_emplace({device, i}, device).first->second.get();
    lane_.order({device, slot.stream}, {device, runs_[i].stream});
  }
  const Call call{.timeout = timeout};
  const bool kernel_is_last = !manifest_.empty() && runs_.empty();
  if (!manifest_.empty())
    manifest_.launch(make_duty(call, kernel_is_last ? slot : slot.without_ticket()), slot.stream);
  try {
    Waiter waiter(*group_.health(), call);
    queue_in_turns(parcels, waiter);
    while (const auto laggard = lane_.is_capturing() ? std::nullopt : manifest_.find_laggard())
      std::this_thread::sleep_for(std::min(waiter.pause(*laggard), 1000us));
  } catch (...) {
    group_.health()->fail(current_error());  // What is queued must still be joined to the ticket.
  }
  for (const Run& run : runs_) lane_.order({device, run.stream}, {device, slot.stream});
  if (!kernel_is_last) slot.finish();
}

// Into the kernel's manifest, and a run for each other pipe.
void Courier::sort(std::span<const Parcel> parcels, cudaStream_t stream) {
  runs_.clear();
  manifest_.clear();
  for (const bool sending : {true, false}) {
    for (size_t i = 0; i < parcels.size(); ++i) {
      const int peer = parcels[i].peer;
      const auto goes_this_way = [&](const Parcel& other) {
        return other.peer == peer && other.sending == sending;
      };
      if (parcels[i].sending != sending || peer == group_.rank() ||
          std::any_of(parcels.begin(), parcels.begin() + static_cast<ptrdiff_t>(i), goes_this_way))
        continue;
      if (Channel& channel = *channels_.at(peer); channel.leg())
        manifest_.add_leg(channel, parcels.subspan(i));
      else
        runs_.push_back({peer, sending, i, 0, stream});
    }
  }
}

// A chunk of each pipe, sends first: streams that share a hardware queue run in the order of
// queueing.
void Courier::queue_in_turns(std::span<const Parcel> parcels, Waiter& waiter) {
  const auto is_done = [&](const Run& run) { return run.parcel == parcels.size(); };
  const auto pause = [&](const Run& run) {
    std::this_thread::sleep_for(std::min(waiter.pause(run.peer), 1000us));
  };
  while (!std::all_of(runs_.begin(), runs_.end(), is_done)) {
    for (Run& run : runs_) {
      if (is_done(run)) continue;
      const Channel& channel = *channels_.at(run.peer);
      while (parcels[0].tag < 0 && !channel.is_matched(run.sending, 1)) pause(run);
      if (!channel.is_matched(run.sending, 1)) {
        pause(run);
        continue;
      }
      queue_chunk(parcels, run);
      waiter.progressed();
    }
  }
}

void Courier::queue_chunk(std::span<const Parcel> parcels, Run& run) {
  const Parcel& parcel = parcels[run.parcel];
  const size_t bytes = Range::clip(parcel.bytes, run.at, Pipe::kSlotBytes);
  channels_.at(run.peer)->queue_chunk(run.sending, parcel.data + run.at, bytes, hash_of(parcel),
                                      run.stream);
  run.at += bytes;
  if (run.at < parcel.bytes) return;
  run.at = 0;
  do {
    ++run.parcel;
  } while (run.parcel < parcels.size() &&
           (parcels[run.parcel].peer != run.peer || parcels[run.parcel].sending != run.sending));
}

// Like the progress thread, it makes no CUDA call.
void Courier::relay() {
  Backoff backoff(true);
  try {
    for (bool busy = true; busy && !group_.health()->failed();) {
      busy = !stopping_;
      {
        const std::lock_guard lock(mutex_);
        for (const auto& [peer, channel] : channels_) {
          if (!channel->is_relayed()) continue;
          if (channel->relay()) backoff.reset();
          busy |= channel->has_cargo();
        }
      }
      std::this_thread::sleep_for(std::min(backoff.next(), 1000us));
    }
  } catch (...) {
    group_.health()->fail(current_error());
  }
}

}  // namespace tutti::cuda
