#pragma once

// A monitor's view of which ranks of the job are alive.

#include <map>

#include "collective/health/health.h"
#include "collective/health/statement.h"

namespace tutti {

// Where the job's ranks run. Both vectors have an entry for each rank.
struct JobLayout {
  std::vector<std::string> labels;  // "node-b, pid 8812"
  std::vector<int> hosts;           // A host is numbered by its lowest rank.
};

// What one monitor knows of the job's ranks, whatever their groups.
struct JobView {
  JobView(int rank, std::shared_ptr<const JobLayout> layout)
      : rank(rank), layout(std::move(layout)), response_timeout(response_timeout_for(size())) {}

  int size() const { return static_cast<int>(layout->hosts.size()); }
  bool shares_host(int other) const { return layout->hosts[other] == layout->hosts[rank]; }
  // Applies a statement whose topic is about the job, not about a group.
  void handle(const Statement& statement);
  // How the loss of rank `other` was detected, for error messages.
  std::string cause_of_loss(int other) const;

  int rank;
  std::shared_ptr<const JobLayout> layout;
  milliseconds response_timeout;

  // These sets only grow, and never hold this rank. Topic defines them.
  RankSet dead;
  RankSet proven_dead;
  RankSet culprits;
  RankSet unreachable;
  RankSet lost;  // Dead or unreachable.
  std::map<Statement::Key, std::pair<RankSet, std::string>> causes;
};

// Floods a statement to every rank's monitor, this rank's included.
class Publisher {
 public:
  virtual void publish(const Statement& statement) = 0;

 protected:
  ~Publisher() = default;
};

}  // namespace tutti
