#pragma once

#include "cuda/routes/channel.h"

namespace tutti::cuda {

// Sends and receives on device memory. They are copies and stream waits, with no kernel, so one
// way serves every layout, and only the two ranks of a pair are involved.
class Courier {
 public:
  Courier(Group& group, Post& post, Lane& lane) : group_(group), post_(post), lane_(lane) {}
  ~Courier() { stop(); }

  // Ends the relay, once it has passed on what it holds.
  void stop();
  // Refuses messages to this rank itself that do not pair up. Then blocks until each new peer
  // comes.
  void connect(std::span<const Parcel> parcels, int device, milliseconds timeout);
  void enqueue(std::span<const Parcel> parcels, int device, milliseconds timeout, const Slot& slot);

 private:
  // The parcels for one pipe, and how far they are queued.
  struct Run {
    int peer;
    bool sending;
    size_t parcel;
    size_t at;
    cudaStream_t stream;
  };

  template <class Visit>
  void for_each_own_pair(std::span<const Parcel> parcels, Visit visit) const;
  void queue_in_turns(std::span<const Parcel> parcels, milliseconds timeout);
  void queue_chunk(std::span<const Parcel> parcels, Run& run);
  void relay();

  Group& group_;
  Post& post_;
  Lane& lane_;
  std::map<std::pair<int, size_t>, Stream> streams_;  // By device.
  std::vector<Run> runs_;

  std::mutex mutex_;  // Between additions to `channels_` and the relay thread.
  std::map<int, std::unique_ptr<Channel>> channels_;
  std::atomic<bool> stopping_{false};
  std::thread relay_;
};

}  // namespace tutti::cuda
