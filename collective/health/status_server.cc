#include "collective/health/status_server.h"

#include <sys/stat.h>
#include <sys/un.h>

#include <sstream>

namespace tutti {
namespace {

constexpr std::string_view kStatusPrefix = "@tutti-status.";
// These bound what clients can cost the job. Those that are accepted together share a survey.
constexpr auto kAcceptPeriod = 50ms;
constexpr size_t kMaxClients = 8;
constexpr auto kClientLifetime = 15s;

}  // namespace

Address StatusName::address() const {
  const std::string name =
      fmt::format("{}{}.{}.{}.{}.{}.{}", kStatusPrefix, user, job, size, rank, pid, pid_namespace);
  Address address;
  auto& unix_address = reinterpret_cast<sockaddr_un&>(address.storage);
  unix_address.sun_family = AF_UNIX;
  name.copy(unix_address.sun_path + 1, name.size(), 1);
  address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + name.size());
  return address;
}

std::optional<StatusName> StatusName::parse(const std::string& text) {
  if (!text.starts_with(kStatusPrefix)) return std::nullopt;
  StatusName name;
  char dot = 0;
  std::istringstream fields(text.substr(kStatusPrefix.size()));
  fields >> name.user >> dot >> name.job >> dot >> name.size >> dot >> name.rank >> dot >>
      name.pid >> dot >> name.pid_namespace;
  if (!fields || name.rank < 0 || name.rank >= name.size) return std::nullopt;
  return name;
}

uint64_t pid_namespace_of(const std::string& process) {
  struct stat status {};
  stat((process + "/ns/pid").c_str(), &status);
  return status.st_ino;
}

StatusServer::StatusServer(const JobView& job, uint32_t job_id, Log log) {
  try {
    listener_ = listen_at(StatusName{geteuid(), job_id, job.size(), job.rank, getpid(),
                                     pid_namespace_of("/proc/self")}
                              .address());
  } catch (const Error& error) {
    log(LogLevel::info, "tutti-status cannot ask this rank: {}", message_of(error));
  }
}

bool StatusServer::serve(Monitor& monitor) {
  const Deadline now = Clock::now();
  for (const Reports& answers : monitor.take_survey_answers()) {
    for (Client& client : clients_) {
      if (client.survey == answers.round.number) client.socket.send(encode(answers));
    }
  }
  clients_.remove_if([&](Client& client) {
    client.socket.flush();
    return client.socket.receive() || !client.socket.is_open() || now > client.expiry;
  });
  if (!listener_ || now < next_accept_) return false;
  next_accept_ = now + kAcceptPeriod;
  return accept_clients(monitor, now);
}

bool StatusServer::accept_clients(Monitor& monitor, Deadline now) {
  const JobView& job = monitor.job();
  std::optional<uint64_t> survey;
  try {
    while (clients_.size() < kMaxClients) {
      Descriptor socket = accept_from(listener_);
      if (!socket) break;
      FramedSocket client(Connection(std::move(socket)), 0);
      client.receive();
      if (!client.is_open()) continue;  // It gave up while this rank was stopped.
      client.send(encode(
          StatusGreeting{.layout = *job.layout, .dead = job.dead, .unreachable = job.unreachable}));
      if (!survey) survey = monitor.begin_survey();
      clients_.push_back({std::move(client), *survey, now + kClientLifetime});
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The process is out of descriptors. The client stays in the backlog.
  }
  return survey.has_value();
}

void StatusServer::add_interests(std::vector<pollfd>& interests) const {
  for (const Client& client : clients_) interests.push_back(client.socket.interest());
}

}  // namespace tutti
