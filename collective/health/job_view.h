#pragma once

#include <map>

#include "collective/health/health.h"
#include "collective/health/statement.h"

namespace tutti {

// Both have an entry for each rank.
struct JobLayout {
  std::vector<std::string> labels;  // "node-b, pid 8812"
  std::vector<int> hosts;
};

// What one monitor knows of the job's ranks, whatever their groups.
struct JobView {
  JobView(int rank, std::shared_ptr<const JobLayout> layout)
      : rank(rank), layout(std::move(layout)), response_timeout(response_timeout_for(size())) {}

  int size() const { return static_cast<int>(layout->hosts.size()); }
  bool shares_host(int other) const { return layout->hosts[other] == layout->hosts[rank]; }
  // Takes in a statement about the job.
  void handle(const Statement& statement);
  // How a lost rank's loss showed.
  std::string cause_of_loss(int other) const;

  int rank;
  std::shared_ptr<const JobLayout> layout;
  milliseconds response_timeout;

  // These only grow. See Topic.
  RankSet dead;
  RankSet proven_dead;
  RankSet culprits;
  RankSet unreachable;
  RankSet lost;  // Dead or unreachable.
  std::map<Statement::Key, std::pair<RankSet, std::string>> causes;
};

// How the parts of a monitor speak to all ranks, this one included.
class Publisher {
 public:
  virtual void publish(const Statement& statement) = 0;

 protected:
  ~Publisher() = default;
};

}  // namespace tutti
