#pragma once

#include "cuda/p2p/sendrecv_builder.h"

namespace tutti::cuda {

// Sends and receives on device memory, which involve only the two ranks of a pair. One kernel
// carries what it can. The rest are copies and stream waits, which serve every layout.
class Courier {
 public:
  Courier(Group& group, Post& post, Lane& lane) : group_(group), post_(post), lane_(lane) {}
  ~Courier() { stop(); }

  // Ends the relay, once it has passed on what it holds.
  void stop();
  // Refuses what cannot be queued.
  void vet(std::span<const Parcel> parcels, int device) const;
  // Blocks until each new peer comes.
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
  void sort(std::span<const Parcel> parcels, cudaStream_t stream);
  void queue_in_turns(std::span<const Parcel> parcels, Waiter& waiter);
  void queue_chunk(std::span<const Parcel> parcels, Run& run);
  void relay();

  Group& group_;
  Post& post_;
  Lane& lane_;
  std::map<std::pair<int, size_t>, Stream> streams_;  // By device.
  std::vector<Run> runs_;
  Manifest manifest_;

  std::mutex mutex_;  // Between additions to `channels_` and the relay thread.
  std::map<int, std::unique_ptr<Channel>> channels_;
  std::atomic<bool> stopping_{false};
  std::thread relay_;
};

}  // namespace tutti::cuda
