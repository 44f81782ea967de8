#include "transport/rendezvous/slurm_pmi.h"

#include <fcntl.h>

#include <array>
#include <memory>

#include "core/log.h"
#include "core/threads.h"
#include "transport/rendezvous/mpi_state.h"
#include "transport/sockets/socket.h"

namespace tutti {
namespace {

std::string_view answer_to_init(std::string_view request) {
  if (request.starts_with("cmd=init pmi_version=1"))
    return "cmd=response_to_init rc=0 pmi_version=1 pmi_subversion=1\n";
  Log{}(LogLevel::warn,
        "MPI asks for PMI-2, but tutti has chosen PMI-1: call MPI_Init first and use "
        "tutti::mpi::connect, or set TUTTI_RENDEZVOUS");
  return "cmd=response_to_init rc=-1 pmi_version=1 pmi_subversion=1\n";
}

// Both sockets block. A client writes each request at once, and then waits for the reply.
void relay_pmi(const Descriptor& program, const Descriptor& server) {
  std::array<pollfd, 2> ends{{{program.get(), POLLIN, 0}, {server.get(), POLLIN, 0}}};
  while (true) {
    if (!poll_for(ends, 24h)) continue;
    const int from = ends[0].revents != 0 ? 0 : 1;
    char block[4096];
    const ssize_t bytes = recv(ends[from].fd, block, sizeof block, 0);
    if (bytes <= 0) return;
    std::string_view message(block, bytes);
    const bool is_init = from == 0 && message.starts_with("cmd=init ");
    if (is_init) message = answer_to_init(message);
    const int to = is_init ? from : 1 - from;
    if (send(ends[to].fd, message.data(), message.size(), MSG_NOSIGNAL) < 0) return;
  }
}

}  // namespace

bool has_mpi_initialized_pmi() {
  if (is_pmi2_initialized())
    fail(ErrorCode::unsupported, "MPI speaks PMI-2 to the launcher, so use tutti::mpi::connect");
  return mpi_state() == MpiState::initialized;
}

void relay_all_but_init(int socket) {
  std::array<int, 2> pair{};
  checked(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair.data()), "open a socket");
  const Descriptor programs_end(pair[0]);
  const auto program = std::make_shared<Descriptor>(pair[1]);
  const auto server = std::make_shared<Descriptor>(
      checked(fcntl(socket, F_DUPFD_CLOEXEC, STDERR_FILENO + 1), "copy a socket"));
  start_thread("tutti-pmi", [=] { relay_pmi(*program, *server); }).detach();
  checked(dup2(programs_end.get(), socket), "copy a socket");
}

}  // namespace tutti
