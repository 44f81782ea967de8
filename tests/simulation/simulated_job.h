#pragma once

// A job with the real monitors, and with simulated programs, data and network. Each rank runs steps
// of allreduces, on the world alone or also on its row and column of a 2-D mesh. On any error it
// shrinks the world and starts again.

#include "collective/health/monitor.h"
#include "tests/simulation/simulated_network.h"

namespace tutti::test {

// Stands in for a group's data path: a call completes once all members have made it with the same
// signature.
struct SimulatedGroup {
  uint64_t id;
  std::shared_ptr<const Membership> members;
  const SimulatedGroup* shrunk_from;
  std::map<uint64_t, RankSet> calls{};  // By signature.
};

class SimulatedJob;

// One rank's program, as a state machine, and its monitor.
class SimulatedRank final : private WatchedWait {
 public:
  enum class State : uint8_t { running, finished, gave_up, killed };

  SimulatedRank(SimulatedJob& job, int rank);

  State state() const { return state_; }
  // Schedules the rank to run by `time`, unless it is stopped.
  void wake(Deadline time);

  // Faults. Lateness and a wrong call apply to the rank's next call.
  void kill();
  void be_late(Clock::duration time) { lateness_ = time; }
  void make_a_wrong_call() { miscalls_next_ = true; }
  void abort();

  // Asks the job as tutti-status does. `surveyed` has the ranks that have answered the last survey.
  void begin_survey();
  const RankSet& surveyed() const { return surveyed_; }

 private:
  // This rank's handle on a group.
  struct Member {
    SimulatedGroup* group = nullptr;
    std::shared_ptr<Health> health;
    explicit operator bool() const { return group != nullptr; }
  };
  enum class Phase : uint8_t { linking, computing, calling, agreeing, opening_survivors };

  std::optional<Stall> stall() override;
  void run();
  bool advance();
  Member open(SimulatedGroup& group, const Member& parent, bool by_shrink);
  void close(Member& member);
  void begin_call(Member& member, Collective collective);
  bool is_call_done() const;
  std::optional<Error> end_call();
  void next_call();
  void begin_shrink(const Error& error);
  void agree_on(Member& failed);
  bool follow_agreement();
  bool follow_opening();
  void end(State state);

  SimulatedJob& job_;
  int rank_;
  std::optional<Monitor> monitor_;
  State state_ = State::running;
  Phase phase_ = Phase::linking;
  Deadline due_ = kNever;
  Deadline computes_until_{};
  Clock::duration lateness_{};
  bool miscalls_next_ = false;
  RankSet surveyed_;

  Member world_;
  std::array<Member, 2> mesh_;  // Its row and its column.
  int calls_made_ = 0;          // In this world.
  Member* in_call_ = nullptr;
  Call call_;

  std::shared_ptr<ShrinkChain> chain_;
  Member failed_;     // A group of survivors that failed before it was open.
  Member survivors_;  // The group of survivors that is being opened.
};

class SimulatedJob {
 public:
  struct Shape {
    int ranks;
    int ranks_per_host;
    int row_length;      // 0: no mesh.
    bool keeps_mesh;     // Rows and columns stay open during a shrink.
    bool waits_in_ring;  // A stall names the previous rank, not the ranks that are missing.
    int steps;
    milliseconds timeout;
    milliseconds silence;
    MaybeAliveRule maybe_alive_rule = find_maybe_alive;
  };
  // Callbacks for checking the run, and for faults that are triggered by its events.
  struct Observer {
    std::function<void(int rank, const Error&)> error;
    std::function<void(int rank, const Error&)> gave_up;
    std::function<void(int rank)> agreed;
    std::function<void(int rank, const SimulatedGroup& before, const SimulatedGroup& after)>
        recovered;
  };

  SimulatedJob(const Shape& shape, std::mt19937_64& random, Observer observer);

  // Returns whether all ranks have ended by `limit`.
  bool run_until(Deadline limit);

  SimulatedGroup& group(uint64_t id, const std::function<std::vector<int>()>& job_ranks,
                        const SimulatedGroup* shrunk_from = nullptr);
  SimulatedRank& rank(int rank) { return *ranks_[rank]; }

  const Shape shape;
  std::mt19937_64& random;
  const Observer observer;
  const std::shared_ptr<const JobLayout> layout;
  EventQueue event_queue;
  SimulatedNetwork network;
  int running;

 private:
  std::map<uint64_t, SimulatedGroup> groups_;
  std::vector<std::unique_ptr<SimulatedRank>> ranks_;
};

}  // namespace tutti::test
