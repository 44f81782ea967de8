#pragma once

#include <functional>
#include <optional>

#include "collective/host_comm.h"

namespace tutti {

// The small blocking collectives that set-up code uses. All ranks run them in the same order,
// within one call that the program made.
struct SetupSteps {
  HostComm& host_comm;
  const Call& call;

  template <class T>
  std::vector<T> gather_all(const T& own) const {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector<T> all(host_comm.size());
    gather_bytes(&own, all.data(), sizeof(T));  // NOLINT(bugprone-sizeof-expression)
    return all;
  }
  std::vector<std::string> gather_strings(std::string own) const;
  void barrier() const;
  // Runs `step`, and returns on all ranks the error of the first rank on which it threw.
  std::optional<Error> attempt(const std::function<void()>& step) const;

  // On one host: sends the file descriptor `own` to all ranks, and calls `take` with the descriptor
  // of each other rank.
  void exchange_descriptors(const Descriptor& own,
                            const std::function<void(int rank, Descriptor)>& take) const;
  // On one host: zeroed memory that all ranks share.
  Mapping share_segment(size_t bytes) const;
  // Passes a file descriptor between two ranks of one host, from any thread. Both ranks give the
  // same `purpose`, and use it only once.
  void send_descriptor(int peer, uint64_t purpose, const Descriptor& own) const;
  Descriptor receive_descriptor(int peer, uint64_t purpose) const;

 private:
  void gather_bytes(const void* own, void* all, size_t bytes) const;
};

}  // namespace tutti
