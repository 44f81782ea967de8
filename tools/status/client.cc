#include "tools/status/client.h"

#include <sys/stat.h>

#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>

namespace tutti::status {
namespace {

// Ranks that have not answered by then are reported so, unless answers are still coming in.
constexpr auto kPatience = 1500ms;
constexpr auto kStillComingIn = 300ms;
constexpr auto kMaxPatience = 10s;
// The asked rank may be frozen, or cut off by stopped neighbours. So while answers are missing,
// further ranks are asked this often.
constexpr auto kAskAnotherAfter = 400ms;
constexpr size_t kMaxAnswerFrame = 256 * kMiB;

// From a PID namespace and a process's number in it, to the number that this process sees.
using InnerPids = std::map<std::pair<uint64_t, pid_t>, pid_t>;

// The numbers after `key` in the status file of `process`, which is a folder in /proc.
std::vector<int64_t> read_status(const std::filesystem::path& process, std::string_view key) {
  std::ifstream status(process / "status");
  std::string word;
  while (status >> word && word != key) continue;
  return {std::istream_iterator<int64_t>(status), {}};
}

InnerPids list_inner_pids() {
  InnerPids pids;
  for (const auto& folder : std::filesystem::directory_iterator("/proc")) {
    // Its number in each PID namespace, from this one to its own.
    const std::vector<int64_t> numbers = read_status(folder.path(), "NSpid:");
    if (numbers.size() > 1)
      pids[{pid_namespace_of(folder.path()), numbers.back()}] = static_cast<pid_t>(numbers[0]);
  }
  return pids;
}

// In a user namespace, a rank knows its user by another number than this process does.
bool is_of_this_user(const LocalRank& rank) {
  // The real user, then the effective one.
  const std::vector<int64_t> users = read_status(fmt::format("/proc/{}", rank.local_pid), "Uid:");
  return (users.size() > 1 ? users[1] : rank.user) == geteuid();
}

class Client {
 public:
  explicit Client(const std::vector<LocalRank>& ranks) : unasked_(ranks.begin(), ranks.end()) {
    answers_.job = ranks.at(0).job;
    for (const LocalRank& name : ranks) {
      if (is_stopped(name.local_pid)) answers_.stopped.insert(name.rank);
    }
  }

  Answers run() {
    const Deadline start = Clock::now();
    Deadline next_ask = start;
    for (Deadline now = start; !is_complete(); now = Clock::now()) {
      if (now > std::clamp(last_answer_ + kStillComingIn, start + kPatience, start + kMaxPatience))
        break;
      if (connections_.empty() || (now >= next_ask && now > last_answer_ + kStillComingIn)) {
        ask_another();
        next_ask = now + kAskAnotherAfter;
      }
      if (connections_.empty()) break;
      receive();
    }
    answers_.stopped = answers_.stopped - answers_.answered;
    answers_.time = last_answer_;
    return std::move(answers_);
  }

 private:
  struct Asked {
    FramedSocket socket;
    bool has_greeted = false;
  };

  RankSet accounted_for() const {
    return answers_.answered | answers_.stopped | answers_.dead | answers_.unreachable;
  }
  bool is_complete() const {
    return answers_.size() > 0 && accounted_for().size() >= answers_.size();
  }

  void ask_another() {
    for (const RankSet known = accounted_for(); !unasked_.empty();) {
      const LocalRank name = unasked_.front();
      unasked_.pop_front();
      if (known.contains(name.rank)) continue;
      if (Descriptor socket = connect_to(name.address(), Clock::now()))
        return connections_.push_back({{Connection(std::move(socket)), kMaxAnswerFrame}});
    }
  }

  void receive() {
    std::vector<pollfd> interests;
    for (const Asked& asked : connections_) interests.push_back(asked.socket.interest());
    poll_for(interests, 20ms);
    const int before = answers_.answered.size();
    for (Asked& asked : connections_) {
      while (const std::optional<std::string> frame = asked.socket.receive()) {
        if (std::exchange(asked.has_greeted, true))
          answers_.add(decode<Reports>(*frame));
        else
          answers_.add_greeting(*frame);
      }
    }
    if (answers_.answered.size() > before) last_answer_ = Clock::now();
    connections_.remove_if([](const Asked& asked) { return !asked.socket.is_open(); });
  }

  std::list<LocalRank> unasked_;
  std::list<Asked> connections_;
  Answers answers_;
  Deadline last_answer_{};
};

}  // namespace

LocalJobs find_local_jobs() {
  std::ifstream sockets("/proc/net/unix");
  if (!sockets) fail_errno("read /proc/net/unix");
  std::set<StatusName> names;  // A name is listed again for each client.
  for (std::string line; std::getline(sockets, line);) {
    const auto name = StatusName::parse(line.substr(line.rfind(' ') + 1));
    if (name) names.insert(*name);
  }
  LocalJobs jobs;
  const uint64_t own_namespace = pid_namespace_of("/proc/self");
  std::optional<InnerPids> inner_pids;
  for (const StatusName& name : names) {
    const bool is_foreign = name.pid_namespace != own_namespace;
    if (is_foreign && !inner_pids) inner_pids = list_inner_pids();
    const LocalRank rank{name,
                         is_foreign ? (*inner_pids)[{name.pid_namespace, name.pid}] : name.pid};
    if (is_of_this_user(rank)) jobs[name.job].push_back(rank);
  }
  return jobs;
}

LocalJobs find_jobs_of(pid_t pid) {
  LocalJobs jobs = find_local_jobs();
  for (auto& [id, names] : jobs) {
    std::stable_partition(names.begin(), names.end(),
                          [&](const LocalRank& name) { return name.local_pid == pid; });
  }
  std::erase_if(jobs, [&](const auto& job) { return job.second[0].local_pid != pid; });
  if (!jobs.empty()) return jobs;
  struct stat process {};
  if (stat(fmt::format("/proc/{}", pid).c_str(), &process) != 0)
    throw_invalid("there is no process {}", pid);
  if (process.st_uid != geteuid())
    throw_invalid("process {} belongs to user {}, and only that user can ask it", pid,
                  process.st_uid);
  throw_invalid(
      "process {} is not a rank of a job with several ranks. It may be a launcher, be in another "
      "container, or still be connecting. Without a PID, tutti-status lists the jobs here",
      pid);
}

bool is_stopped(pid_t pid) {
  std::string line;
  std::getline(std::ifstream(fmt::format("/proc/{}/stat", pid)), line, '\0');
  // The state follows the program's name, which may hold any character.
  const std::string rest = line.substr(line.rfind(')') + 1);
  return rest.starts_with(" T") || rest.starts_with(" t");
}

std::string command_of(pid_t pid) {
  std::string command(80, '\0');
  std::ifstream(fmt::format("/proc/{}/cmdline", pid)).read(command.data(), std::ssize(command));
  command.resize(command.find_last_not_of('\0') + 1);
  std::replace(command.begin(), command.end(), '\0', ' ');
  return command;
}

Answers ask(const std::vector<LocalRank>& ranks) {
  Answers answers = Client(ranks).run();
  // With no greeting, the sockets' names are all that is known.
  const bool has_labels = answers.size() > 0;
  if (!has_labels) answers.labels.resize(ranks[0].size);
  for (const LocalRank& name : ranks) {
    if (name.rank >= answers.size()) continue;
    std::string& label = answers.labels[name.rank];
    if (!has_labels) label = fmt::format("pid {}", name.pid);
    if (name.local_pid != 0 && name.local_pid != name.pid)
      label += fmt::format(", which is {} here", name.local_pid);
  }
  return answers;
}

}  // namespace tutti::status
