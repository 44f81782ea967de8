#pragma once

// The socket at which tutti-status asks a rank about its job.
//
// It is in the abstract Unix namespace, so it leaves no file, and /proc/net/unix lists it. Only the
// same user may connect, and nothing is read from the client. The rank sends a StatusGreeting,
// starts a survey (survey.h), and passes on each batch of answers until the client hangs up.

#include <list>

#include "collective/health/monitor.h"
#include "transport/sockets/framed_socket.h"
#include "transport/sockets/socket.h"

namespace tutti {

// What the socket's name says, so that jobs can be listed without asking them.
struct StatusName {
  uid_t user = 0;
  uint32_t job = 0;
  int size = 0;
  int rank = 0;
  pid_t pid = 0;
  uint64_t pid_namespace = 0;  // In which `pid` holds. Containers may share a network and not PIDs.

  Address address() const;
  // `text` is a name as /proc/net/unix shows it.
  static std::optional<StatusName> parse(const std::string& text);
  auto operator<=>(const StatusName&) const = default;  // NOLINT(modernize-use-nullptr)
};

// `process` is a folder in /proc. 0 if it cannot be read.
uint64_t pid_namespace_of(const std::string& process);

struct StatusGreeting {
  // Changes with this message and with those of a survey.
  static constexpr uint32_t kVersion = 2;

  uint32_t version = kVersion;
  JobLayout layout;
  RankSet dead;
  RankSet unreachable;

  template <class Archive>
  void fields(Archive& archive) {
    archive(version, layout.labels, layout.hosts, dead, unreachable);
  }
};

// Used by the monitor's thread alone. Nothing here blocks, and nothing that goes wrong here reaches
// the job.
class StatusServer {
 public:
  StatusServer(const JobView& job, uint32_t job_id, Log log);

  // Call after each step of the monitor. Returns whether the monitor has a survey to begin.
  bool serve(Monitor& monitor);
  void add_interests(std::vector<pollfd>& interests) const;

 private:
  struct Client {
    FramedSocket socket;
    uint64_t survey;
    Deadline expiry;
  };
  bool accept_clients(Monitor& monitor, Deadline now);

  Descriptor listener_;
  std::list<Client> clients_;
  Deadline next_accept_{};
};

}  // namespace tutti
