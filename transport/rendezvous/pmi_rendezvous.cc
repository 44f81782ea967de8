// A rendezvous through the launcher's PMI server, as under Hydra: put, barrier, get.
//
// The server allows a process one connection and one "finalize". All of the process's connects
// share that connection, and so does its MPI library.

#include <fcntl.h>

#include <climits>
#include <cstdlib>
#include <filesystem>
#include <mutex>

#include "transport/rendezvous/host_lookup.h"
#include "transport/rendezvous/mpi_state.h"
#include "transport/rendezvous/pmi_client.h"
#include "transport/rendezvous/slurm_pmi.h"

namespace tutti {
namespace {

// For the first answers of the server, which is on this host. The job's timeout is not known yet.
constexpr milliseconds kPmiGreetingTime = 60s;

// The socket that the MPI library has connected to one of these addresses, if any.
std::optional<int> find_connection(const std::vector<Address>& server) {
  std::error_code no_proc;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", no_proc)) {
    const int number = std::stoi(entry.path().filename());
    Address peer{.length = sizeof peer.storage};
    if (getpeername(number, reinterpret_cast<sockaddr*>(&peer.storage), &peer.length) < 0) continue;
    for (const Address& address : server) {
      if (peer.describe() == address.describe()) return number;
    }
  }
  return std::nullopt;
}

Descriptor copy_of_socket(int number) {
  return Descriptor(
      checked(fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "use the launcher's PMI_FD"));
}

// A socket to the server at PMI_PORT. `is_new` says that it is not a copy of the MPI library's.
Descriptor connect_to_pmi_port(const Countdown& deadline, bool& is_new) {
  const std::string text = variable("PMI_PORT").value_or("");
  const size_t colon = text.rfind(':');
  HostLookup lookup(text.substr(0, colon),
                    parse_integer("the port in PMI_PORT", text.substr(colon + 1), 1, 65535));
  const std::vector<Address> server = lookup.await({0, 1, deadline.left()});
  const auto existing = find_connection(server);
  is_new = !existing;
  if (existing) return copy_of_socket(*existing);
  // Hydra 4.0 crashes if a process comes back after MPI_Finalize.
  if (mpi_state() == MpiState::initialized)
    fail(ErrorCode::unsupported, "MPI has no open connection to PMI_PORT");
  for (const Address& address : server) {
    if (Descriptor socket = connect_to(address, Clock::now() + deadline.left())) return socket;
  }
  fail_errno("reach the launcher at PMI_PORT " + in_quotes(text));
}

// Makes a later MPI_Init use `socket`, as if the launcher had passed it.
void offer_to_mpi(const Descriptor& socket, int rank, int size) {
  checked(fcntl(socket.get(), F_SETFL, 0), "set a socket option");  // MPI expects it to block.
  const int copy = checked(fcntl(socket.get(), F_DUPFD, STDERR_FILENO + 1), "copy a socket");
  // NOLINTBEGIN(concurrency-mt-unsafe): PMI has no other way to hand over a connection.
  setenv("PMI_FD", std::to_string(copy).c_str(), 1);
  setenv("PMI_RANK", std::to_string(rank).c_str(), 1);
  setenv("PMI_SIZE", std::to_string(size).c_str(), 1);
  // NOLINTEND(concurrency-mt-unsafe)
}

struct PmiSession {
  std::mutex mutex;
  std::optional<PmiClient> client;
  pid_t owner = 0;  // The process that opened `client`, as opposed to a forked child.
  int size = 0;     // Known only at PMI_PORT.
  int exchanges = 0;
  bool interrupted = false;  // An exchange has failed half way.

  // Call with `mutex` held.
  PmiClient& open(const Countdown& deadline, bool at_port) {
    if (client) {
      require_usable_session(owner, interrupted);
      return *client;
    }
    try {
      client.emplace(at_port ? open_port(deadline) : open_descriptor(deadline));
    } catch (const Error& error) {
      fail(error.code(),
           "{}. PMI serves only one program in each task, until MPI_Finalize: set TUTTI_RENDEZVOUS "
           "to meet elsewhere",
           message_of(error));
    }
    owner = getpid();
    return *client;
  }

 private:
  // Hydra answers a process's barriers only on its newest connection, so a second would hang MPI.
  PmiClient open_port(const Countdown& deadline) {
    const int rank = parse_integer("PMI_ID", variable("PMI_ID").value_or(""), 0, kMaxRanks - 1);
    bool is_new = false;
    const Descriptor socket = connect_to_pmi_port(deadline, is_new);
    PmiClient opened(copy_of_socket(socket.get()));
    size = opened.identify(rank, deadline);
    opened.init(deadline);
    if (is_new) offer_to_mpi(socket, rank, size);
    return opened;
  }

  // Slurm sets PMI_JOBID, to the name of its key-value space.
  static PmiClient open_descriptor(const Countdown& deadline) {
    const int socket = parse_integer("PMI_FD", variable("PMI_FD").value_or(""), 0, INT_MAX);
    const auto slurm_job = variable("PMI_JOBID");
    const bool is_initialized = slurm_job && has_mpi_initialized_pmi();
    PmiClient opened(copy_of_socket(socket));
    if (!is_initialized) opened.init(deadline);
    if (opened.kvs_name(deadline) != slurm_job || is_initialized) return opened;
    relay_all_but_init(socket);
    return PmiClient(copy_of_socket(socket));
  }
};

PmiSession& pmi_session() {
  static auto* const session = new PmiSession;  // Outlives the static destructors.
  return *session;
}

// Runs after all exit handlers. MPICH finalizes in one, and dies of SIGPIPE if that comes second.
__attribute__((destructor)) void finalize_pmi() {
  PmiSession& session = pmi_session();
  const std::unique_lock lock(session.mutex, std::try_to_lock);
  if (lock && session.client && session.owner == getpid()) session.client->finalize();
}

class PmiRendezvous final : public Rendezvous {
 public:
  explicit PmiRendezvous(const BootstrapArgs& bootstrap)
      : bootstrap_(bootstrap), client_(session_.open(bootstrap_.deadline, !variable("PMI_FD"))) {}

  std::vector<std::string> exchange(const std::string& payload) override {
    const auto key = [round = ++session_.exchanges](int rank) {
      return fmt::format("tutti-{}-{}", round, rank);
    };
    session_.interrupted = true;
    client_.put(key(bootstrap_.rank), payload, bootstrap_.deadline);
    client_.barrier(bootstrap_.deadline);
    std::vector<std::string> payloads(bootstrap_.size);
    for (int rank = 0; rank < bootstrap_.size; ++rank)
      payloads[rank] = client_.get(key(rank), bootstrap_.deadline);
    if (payloads[bootstrap_.rank] != payload) {
      fail(ErrorCode::unsupported,
           "another program in this task has used the launcher's PMI server: set TUTTI_RENDEZVOUS "
           "to meet elsewhere");
    }
    session_.interrupted = false;
    return payloads;
  }

 private:
  BootstrapArgs bootstrap_;
  PmiSession& session_ = pmi_session();
  std::lock_guard<std::mutex> lock_{session_.mutex};
  PmiClient& client_;
};

}  // namespace

int pmi_job_size() {
  PmiSession& session = pmi_session();
  const std::lock_guard lock(session.mutex);
  if (!session.client) session.open(Countdown(kPmiGreetingTime), true);
  return session.size;
}

std::unique_ptr<Rendezvous> pmi_rendezvous(const BootstrapArgs& bootstrap) {
  return std::make_unique<PmiRendezvous>(bootstrap);
}

}  // namespace tutti
