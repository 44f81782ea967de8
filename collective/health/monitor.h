#pragma once

#include <condition_variable>
#include <map>
#include <thread>

#include "collective/health/gossip.h"
#include "collective/health/watch.h"

namespace tutti {

// One thread per rank of a job, whatever the number of groups. It carries no data, so it answers
// while the program computes, or waits in the wrong call.
class Monitor {
 public:
  // `labels` and `hosts` have an entry for each rank of the job.
  Monitor(Switchboard& switchboard, std::vector<std::string> labels, std::vector<int> hosts,
          const Settings& settings);
  ~Monitor();

  // `job_ranks` lists the group's members, of which this is number `rank`.
  void watch(const std::shared_ptr<Health>& health, int rank, const std::vector<int>& job_ranks,
             Log log);
  void unwatch(Health& health);
  // Agrees with the others on who is left of a group, which fails. Gives up if `waiter` fails.
  Survivors shrink(const Health& health, int rivals, const Health& waiter);

 private:
  struct Entry {
    std::shared_ptr<Health> health;
    std::vector<int> job_ranks;
    Watch watch;
  };

  void run();
  void listen();
  void hear(const Notice& notice);
  void report_loss(std::vector<int> job_ranks, Fate fate, const std::string& cause);
  bool lose(int job_rank, Fate fate, const std::string& cause);
  void inform(Entry& entry, int job_rank) const;
  void wake() const;

  const int rank_;
  const std::vector<std::string> labels_;
  const std::vector<int> hosts_;
  const Descriptor alarm_;

  std::mutex mutex_;
  std::condition_variable ticked_;
  Gossip gossip_;
  std::map<uint64_t, Entry> groups_;
  std::deque<std::pair<Deadline, Notice>> early_;  // For groups that this rank may yet join.
  std::vector<Fate> fates_;
  std::map<int, std::string> causes_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti
