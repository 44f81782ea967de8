#pragma once

// A job whose monitors are the real ones, and whose programs, data and network are simulated. Each
// rank makes steps of calls, in a mesh of rows and columns or without one, and shrinks on any
// error.

#include "collective/health/monitor.h"
#include "tests/simulation/simulated_network.h"

namespace tutti::test {

// What the ranks of a group share: who has made which call.
struct SimulatedGroup {
  uint64_t id;
  std::shared_ptr<const Membership> members;
  const SimulatedGroup* shrunk_from;
  std::map<uint64_t, RankSet> calls{};  // By signature.
};

class SimulatedJob;

class SimulatedRank final : private WatchedWait {
 public:
  enum class State : uint8_t { running, finished, gave_up, killed };

  SimulatedRank(SimulatedJob& job, int rank);

  State state() const { return state_; }
  // Makes sure that it runs by `time`, unless it is stopped.
  void wake(Deadline time);

  void kill();
  void be_late(Clock::duration time) { lateness_ = time; }
  void make_a_wrong_call() { miscalls_next_ = true; }
  void abort();

 private:
  // A rank's side of a group.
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

  Member world_;
  std::array<Member, 2> mesh_;  // Its row and its column.
  int calls_made_ = 0;          // In this world.
  Member* in_call_ = nullptr;
  Call call_;

  std::shared_ptr<ShrinkChain> chain_;
  Member failed_;     // A group of survivors that failed before it was open.
  Member survivors_;  // The one that is being opened.
};

class SimulatedJob {
 public:
  struct Shape {
    int ranks;
    int ranks_per_host;
    int row_length;      // 0: no mesh.
    bool keeps_mesh;     // Until after the shrink.
    bool waits_in_ring;  // Else a waiting rank sees who is missing.
    int steps;
    milliseconds timeout;
    milliseconds silence;
    MaybeAliveRule maybe_alive_rule = find_maybe_alive;
  };
  // What the checker, and faults that wait for their moment, are told.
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
