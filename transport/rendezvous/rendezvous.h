#pragma once

// The bootstrap: a slow allgather through which ranks exchange their addresses before they have any
// connection to each other. There is one implementation for each way of starting a job.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <tutti/store.h>

#include "core/log.h"
#include "core/types.h"
#include "transport/rendezvous/launch_id.h"
#include "transport/sockets/key.h"
#include "transport/sockets/socket.h"

namespace tutti {

inline constexpr size_t kMaxPayload = 4 * kKiB;  // What one rank may give to one exchange.
// The limit on all ranks' payloads together, and on any value in a store.
inline constexpr size_t kMaxGatheredBytes = 256 * kMiB;

// This process's place in the job, and the time allowed for the whole bootstrap.
struct BootstrapArgs {
  int rank;
  int size;
  milliseconds timeout;
  Key secret{};  // Derived from TUTTI_SECRET. If that is unset, anybody can compute it.
  LogLevel log = LogLevel::off;
  LaunchId launch{};
  Countdown deadline{timeout};
};

class Rendezvous {
 public:
  virtual ~Rendezvous() = default;

  // An allgather: every rank gives a payload, and gets all of them in rank order. It may be called
  // several times. Throws `timeout` at `BootstrapArgs::deadline`, naming the absent ranks if known.
  virtual std::vector<std::string> exchange(const std::string& payload) = 0;
};

// The same type as `detail::Allgather` in <tutti/communicator.h>.
using AllgatherFunction =
    std::function<bool(const void* own, void* all, size_t bytes, milliseconds timeout)>;

// Starts a rendezvous server in this process, like ncclGetUniqueId, and returns its URL:
// "invitation://key@host:port,host:port".
std::string make_invitation(const Settings& settings);
// Opens an invitation's URL, "tcp://host:port" or "file:///directory".
std::unique_ptr<Rendezvous> open_rendezvous(const BootstrapArgs& bootstrap, const std::string& url);
// Rank 0 listens at `host`, or at all its addresses if `host` is not one of them.
std::unique_ptr<Rendezvous> tcp_rendezvous(const BootstrapArgs& bootstrap, const std::string& host,
                                           int port);
// Rank 0 listens at `Address::local(name)`.
std::unique_ptr<Rendezvous> local_rendezvous(const BootstrapArgs& bootstrap, uint64_t name);
// The server of an invitation. It runs on a detached thread, in a process that need not be a rank,
// until the ranks disconnect or the timeout passes.
void serve_invitation(std::vector<Descriptor> listeners, const Key& secret, milliseconds timeout);
// A client of that server. Every rank is one, rank 0 included.
std::unique_ptr<Rendezvous> invitation_rendezvous(const BootstrapArgs& bootstrap,
                                                  const std::vector<Address>& addresses);
std::unique_ptr<Rendezvous> store_rendezvous(const BootstrapArgs& bootstrap,
                                             std::shared_ptr<Store> store);
// Through the launcher's server: PMIx under mpirun, or PMI under Hydra and `srun --mpi=pmi2`. A
// process has one session with it at a time.
std::unique_ptr<Rendezvous> pmix_rendezvous(const BootstrapArgs& bootstrap);
std::unique_ptr<Rendezvous> pmi_rendezvous(const BootstrapArgs& bootstrap);
// For launchers that set no variable for the size: PMIx in general, and PMI at PMI_PORT.
int pmix_job_size();
int pmi_job_size();
// `pmix_job_size` leaves its session open for `pmix_rendezvous`. Call this if none follows.
void release_pmix();
// Throws if such a session is a forked parent's, or is out of step after a failed exchange.
void require_usable_session(pid_t owner, bool interrupted);
// Over the program's own allgather, such as MPI's.
std::unique_ptr<Rendezvous> allgather_rendezvous(const BootstrapArgs& bootstrap,
                                                 AllgatherFunction allgather);
std::unique_ptr<Rendezvous> single_rank_rendezvous();

// Why a rendezvous failed, in a form that can be sent to the ranks that did arrive.
struct BootstrapError {
  int32_t code = -1;  // An ErrorCode, or -1 for none.
  std::string message;
  std::vector<int> ranks;

  static BootstrapError timed_out(const BootstrapArgs& bootstrap, std::vector<int> absent);
  static BootstrapError wrong_size(const BootstrapArgs& bootstrap, int rank, int size);
  static BootstrapError wrong_launch(int rank, const LaunchId& own, const LaunchId& rank_zero);
  void throw_if_set() const;

  template <class Archive>
  void fields(Archive& archive) {
    archive(code, message, ranks);
  }
};

}  // namespace tutti
