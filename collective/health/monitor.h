#pragma once

#include <map>
#include <set>
#include <thread>

#include "collective/health/gossip.h"
#include "collective/health/watch.h"

namespace tutti {

// One thread per rank of a job, whatever the number of groups. It carries no data, so it answers
// while the program computes, or waits in the wrong call.
class Monitor {
 public:
  // `labels` and `on_this_host` have an entry for each rank of the job.
  Monitor(Switchboard& switchboard, std::vector<std::string> labels,
          const std::vector<bool>& on_this_host, milliseconds timeout);
  ~Monitor();

  // `job_ranks` lists the group's members, of which this is number `rank`.
  void watch(const std::shared_ptr<Health>& health, int rank, const std::vector<int>& job_ranks,
             Log log);
  void unwatch(Health& health);

 private:
  struct Entry {
    std::shared_ptr<Health> health;
    std::vector<int> job_ranks;
    Watch watch;

    void lose(int job_rank);
  };

  void run();
  void hear(const Notice& notice);
  void lose(int job_rank);
  void wake() const;

  const std::vector<std::string> labels_;
  const Descriptor alarm_;

  std::mutex mutex_;
  Gossip gossip_;
  std::map<uint64_t, Entry> groups_;
  std::deque<std::pair<Deadline, Notice>> early_;  // For groups that this rank may yet join.
  std::set<int> lost_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti
