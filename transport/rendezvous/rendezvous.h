#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <tutti/communicator.h>

#include "core/types.h"
#include "transport/sockets/key.h"
#include "transport/sockets/socket.h"

namespace tutti {

inline constexpr size_t kMaxPayload = 4 * kKiB;
// All ranks' notes, or any value in a store.
inline constexpr size_t kMaxGatheredBytes = 256 * kMiB;

// Who we are, and how long the ranks have to meet.
struct BootstrapArgs {
  int rank;
  int size;
  milliseconds timeout;
  Key secret{};  // From TUTTI_SECRET. Without one, it is known to all.
  Countdown deadline{timeout};
};

// Where the ranks meet before they have any other connection.
class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  // Every rank gives a note and gets all of them, in rank order. Throws `timeout`, naming the
  // absent ranks, at the seat's deadline.
  virtual std::vector<std::string> exchange(const std::string& note) = 0;
};

// Hosts a rendezvous, and returns its URL: "invitation://key@host:port,host:port".
std::string make_invitation(const Settings& settings);
// From such a URL, "tcp://host:port" or "file:///directory".
std::unique_ptr<Rendezvous> open_rendezvous(const BootstrapArgs& bootstrap, const std::string& url);
// Rank 0 listens at all of `addresses` that it has, and the others try them all.
std::unique_ptr<Rendezvous> socket_rendezvous(const BootstrapArgs& bootstrap,
                                              const std::vector<Address>& addresses);
// The same, served by a thread of any process, until the ranks have met or the time is up.
void host_rendezvous(std::vector<Descriptor> listeners, const Key& secret, milliseconds timeout);
std::unique_ptr<Rendezvous> visit_rendezvous(const BootstrapArgs& bootstrap,
                                             const std::vector<Address>& addresses);
std::unique_ptr<Rendezvous> store_rendezvous(const BootstrapArgs& bootstrap,
                                             std::shared_ptr<Store> store);
std::unique_ptr<Rendezvous> pmix_rendezvous(const BootstrapArgs& bootstrap);
// Through the launcher's socket, as Hydra and `srun --mpi=pmi2` give one.
std::unique_ptr<Rendezvous> pmi_rendezvous(const BootstrapArgs& bootstrap, int socket);
// Through the program's own allgather.
std::unique_ptr<Rendezvous> allgather_rendezvous(const BootstrapArgs& bootstrap,
                                                 detail::Allgather allgather);
std::unique_ptr<Rendezvous> lone_rendezvous();

// Why the ranks did not meet, in a form that can be passed on to those that came.
struct BootstrapError {
  int32_t code = -1;  // An ErrorCode, or -1 for none.
  std::string message;
  std::vector<int> ranks;

  static BootstrapError of(const BootstrapArgs& bootstrap, std::vector<int> absent);
  static BootstrapError wrong_size(const BootstrapArgs& bootstrap, int rank, int size);
  void raise_if_set() const;

  template <class Archive>
  void fields(Archive& archive) {
    archive(code, message, ranks);
  }
};

}  // namespace tutti
