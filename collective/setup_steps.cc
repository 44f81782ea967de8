#include "collective/setup_steps.h"

#include <algorithm>

#include "core/error.h"

namespace tutti {

// An allreduce, since an allgather would connect every rank to every other.
void SetupSteps::barrier() const {
  std::byte token{};
  host_comm.run_now(call, {{.ranks = host_comm.size(), .bytes = 1}, &token, &token});
}

void SetupSteps::gather_bytes(const void* own, void* all, size_t bytes) const {
  host_comm.run_now(call, {{.from = Role::owner, .ranks = host_comm.size(), .bytes = bytes},
                           static_cast<const std::byte*>(own),
                           static_cast<std::byte*>(all)});
}

std::vector<std::string> SetupSteps::gather_strings(std::string own) const {
  const std::vector<size_t> lengths = gather_all(own.size());
  own.resize(*std::max_element(lengths.begin(), lengths.end()));
  std::string all(own.size() * lengths.size(), '\0');
  gather_bytes(own.data(), all.data(), own.size());
  std::vector<std::string> strings(lengths.size());
  for (size_t rank = 0; rank < lengths.size(); ++rank)
    strings[rank] = all.substr(rank * own.size(), lengths[rank]);
  return strings;
}

std::optional<Error> SetupSteps::attempt(const std::function<void()>& step) const {
  struct Outcome {
    bool failed;
    ErrorCode code;
    std::array<char, 400> message;
  };
  Outcome own{};
  try {
    step();
  } catch (...) {
    const Error error = current_error();
    own = {true, error.code(), {}};
    message_of(error).copy(own.message.data(), own.message.size() - 1);
  }
  const std::vector<Outcome> all = gather_all(own);
  for (int rank = 0; rank < host_comm.size(); ++rank) {
    if (all[rank].failed)
      return Error(all[rank].code,
                   fmt::format("rank {}: {}", host_comm.comm_rank(rank), all[rank].message.data()),
                   {host_comm.comm_rank(rank)}, {host_comm.job_ranks()[rank]});
  }
  return std::nullopt;
}

void SetupSteps::send_descriptor(int peer, uint64_t purpose, const Descriptor& own) const {
  try {
    host_comm.job()->connection_manager().dial_local(host_comm.job_ranks()[peer],
                                                     host_comm.connection_id().with(purpose), own);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::peer_lost) throw;
    Waiter(*host_comm.health(), call).lose(host_comm.comm_rank(peer), error);
  }
}

Descriptor SetupSteps::receive_descriptor(int peer, uint64_t purpose) const {
  for (Waiter waiter(*host_comm.health(), call);;
       std::this_thread::sleep_for(waiter.pause(host_comm.comm_rank(peer)))) {
    if (auto taken = host_comm.job()->connection_manager().answer_local(
            host_comm.job_ranks()[peer], host_comm.connection_id().with(purpose)))
      return std::move(taken->payload);
  }
}

// A few at a time, since the kernel limits how many descriptors one user has in flight.
void SetupSteps::exchange_descriptors(const Descriptor& own,
                                      const std::function<void(int, Descriptor)>& take) const {
  constexpr int kDescriptorsAtOnce = 4;
  const uint64_t purpose = host_comm.next_purpose(call);
  for (int first = 1; first < host_comm.size(); first += kDescriptorsAtOnce) {
    const int end = std::min(first + kDescriptorsAtOnce, host_comm.size());
    for (int step = first; step < end; ++step)
      send_descriptor((host_comm.rank() + step) % host_comm.size(), purpose, own);
    for (int step = first; step < end; ++step) {
      const int peer = (host_comm.rank() + host_comm.size() - step) % host_comm.size();
      take(peer, receive_descriptor(peer, purpose));
    }
  }
}

Mapping SetupSteps::share_segment(size_t bytes) const {
  const uint64_t purpose = host_comm.next_purpose(call);
  const Descriptor segment =
      host_comm.rank() == 0 ? create_segment(bytes) : receive_descriptor(0, purpose);
  for (int peer = 1; peer < host_comm.size() && host_comm.rank() == 0; ++peer)
    send_descriptor(peer, purpose, segment);
  return Mapping(segment);
}

}  // namespace tutti
