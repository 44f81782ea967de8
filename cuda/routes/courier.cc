#include "cuda/routes/courier.h"

#include <algorithm>
#include <future>

#include "cuda/routes/choice.h"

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

void Courier::connect(std::span<const Parcel> parcels, int device, milliseconds timeout) {
  for_each_own_pair(parcels, [](const Parcel&, const Parcel&) {});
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
  for (const Parcel& parcel : parcels) {
    if (parcel.peer != group_.rank()) channels_.at(parcel.peer)->set_timeout(timeout);
  }
}

void Courier::enqueue(std::span<const Parcel> parcels, int device, milliseconds timeout,
                      const Slot& slot) {
  for_each_own_pair(parcels, [&](const Parcel& send, const Parcel& receive) {
    queue_copy(receive.data, send.data, send.bytes, slot.stream);
  });
  runs_.clear();
  for (const bool sending : {true, false}) {
    for (size_t i = 0; i < parcels.size(); ++i) {
      const int peer = parcels[i].peer;
      const auto is_this_pipe = [&](const Run& run) {
        return run.peer == peer && run.sending == sending;
      };
      if (parcels[i].sending == sending && peer != group_.rank() &&
          std::none_of(runs_.begin(), runs_.end(), is_this_pipe)) {
        runs_.push_back({peer, sending, i, 0, slot.stream});
      }
    }
  }
  // Each pipe gets a stream, so that none holds up another. An alltoallv needs none: all ranks
  // queue it in the same turns, and in place it depends on that order.
  for (size_t i = 1; i < runs_.size() && parcels[0].tag >= 0; ++i) {
    runs_[i].stream = streams_.try_emplace({device, i}, device).first->second.get();
    lane_.order(device, slot.stream, runs_[i].stream);
  }
  try {
    queue_in_turns(parcels, timeout);
  } catch (...) {
    group_.health()->fail(current_error());  // What is queued must still be joined to the ticket.
  }
  for (const Run& run : runs_) lane_.order(device, run.stream, slot.stream);
  slot.finish();
}

// A chunk of each pipe, sends first: streams that share a hardware queue run in the order of
// queueing.
void Courier::queue_in_turns(std::span<const Parcel> parcels, milliseconds timeout) {
  const Call call{.timeout = timeout};
  Waiter waiter(*group_.health(), call);
  const auto is_done = [&](const Run& run) { return run.parcel == parcels.size(); };
  const auto pause = [&](const Run& run) {
    std::this_thread::sleep_for(std::min(waiter.pause(run.peer), 1000us));
  };
  while (!std::all_of(runs_.begin(), runs_.end(), is_done)) {
    for (Run& run : runs_) {
      if (is_done(run)) continue;
      const Channel& channel = *channels_.at(run.peer);
      while (parcels[0].tag < 0 && !channel.can_queue(run.sending)) pause(run);
      if (!channel.can_queue(run.sending)) {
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
  const auto hash = static_cast<uint32_t>(
      mix(mix(parcel.bytes + 1, static_cast<uint64_t>(parcel.type)), parcel.tag) >> 32);
  const size_t bytes = Range::clip(parcel.bytes, run.at, Pipe::kSlotBytes);
  channels_.at(run.peer)->queue_chunk(run.sending, parcel.data + run.at, bytes, hash, run.stream);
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
