// Injects seeded random faults into simulated jobs, and checks the monitor's guarantees: no rank
// hangs, errors blame only faulty ranks, a healthy majority recovers, and neither a minority nor
// two separate sets of survivors go on. SIMULATION_RUNS sets the number of runs, and
// SIMULATION_SEED the first seed.

#include <unistd.h>

#include "tests/simulation/simulated_job.h"
#include "tests/support/ranks.h"

namespace tutti::test::simulated {
namespace {

enum class Fault : uint8_t {
  // A correct program must get through these with no error.
  suspension,
  reset,
  delay,
  short_stop,
  short_outage,
  // These are the fault of particular ranks.
  death,
  many_deaths,
  stop,
  lateness,
  wrong_call,
  abort,
  // These are the network's fault.
  partition,
  firewall,
  count
};

// When a fault is injected.
enum class Trigger : uint8_t { during_calls, after_an_error, as_a_rank_agrees };

// One simulated job, its faults and its checks.
class Run {
 public:
  Run(uint64_t seed, int ranks, MaybeAliveRule rule = find_maybe_alive)
      : random_(seed),
        job_(random_shape(ranks, rule), random_,
             {[this](int rank, const Error& error) { on_error(rank, error); },
              [this](int rank, const Error& error) {
                final_errors_[rank] =
                    fmt::format("at {} ms, {}", now().time_since_epoch() / 1ms, error.what());
              },
              [this](int rank) { on_agreement(rank); },
              [this](int rank, const auto& before, const auto& after) {
                on_recovery(rank, before, after);
              }}) {}

  void plan(Fault fault, Trigger trigger) {
    if (trigger != Trigger::during_calls)
      return triggered_faults_.emplace_back(trigger, fault), void();
    job_.event_queue.at(Deadline(up_to(400ms) + 500ms), [=, this] { inject(fault, pick(size())); });
  }
  // Makes long faults outlast the timeout by at least `time`. Otherwise a stopped rank may resume
  // before it is blamed.
  void exceed_deadlines_by(Clock::duration time) { min_excess_ = time; }
  void plan_at_random() {
    for (int count = 1 + pick(3), index = 0; index < count; ++index) {
      const auto trigger = static_cast<Trigger>(index == 0 ? 0 : pick(3));
      const auto fault = static_cast<Fault>(pick(static_cast<int>(Fault::count)));
      plan(trigger == Trigger::as_a_rank_agrees && pick(2) == 0 ? Fault::stop : fault, trigger);
    }
    // Surveys must change none of the guarantees.
    for (int surveys = pick(4) == 0 ? 20 : 0; surveys > 0; --surveys) {
      job_.event_queue.at(Deadline(up_to(2 * job_.shape.timeout)),
                          [this] { job_.rank(pick(size())).begin_survey(); });
    }
  }
  // Stops the neighbours of rank 0 that are 1, 2 and 4 ranks on. Returns who answers it in `time`.
  RankSet survey_beside_stopped_ranks(Clock::duration time) {
    job_.run_until(Deadline(700ms));
    for (const int rank : {1, 2, 4}) job_.network.stop_process(rank, now() + 1h);
    job_.rank(0).begin_survey();
    job_.run_until(now() + time);
    return job_.rank(0).surveyed();
  }

  // Runs the job. Returns the violated guarantees, or an empty string.
  std::string execute() {
    if (!job_.run_until(Deadline(30min))) add_violation("a rank hangs");
    // Healthy ranks must finish if fewer than half of the ranks are faulty, or if the only faults
    // are deaths in a job so small that every survivor sees them.
    const bool must_recover =
        !is_cut_ && (2 * at_fault_.size() < size() ||
                     (size() <= 5 && only_deaths_ && at_fault_.size() < size()));
    for (int rank = 0; rank < size() && must_recover; ++rank) {
      if (!at_fault_.contains(rank) && job_.rank(rank).state() != SimulatedRank::State::finished)
        add_violation(
            fmt::format("healthy rank {} does not finish: {}", rank, final_errors_[rank]));
    }
    return violations_.empty() ? ""
                               : fmt::format("{} ranks;{}\n{}", size(), fault_log_, violations_);
  }

  bool has_recovered() const { return !recovered_.empty(); }
  double frames_per_rank() const { return static_cast<double>(job_.network.frames()) / size(); }

 private:
  int pick(int count) { return static_cast<int>(random_() % count); }
  Clock::duration up_to(Clock::duration limit) { return limit * pick(1000) / 1000; }
  int size() const { return job_.shape.ranks; }
  Deadline now() const { return job_.event_queue.now(); }

  SimulatedJob::Shape random_shape(int ranks, MaybeAliveRule rule) {
    // Favour small jobs: they show most kinds of race, and large ones take long.
    if (ranks == 0) {
      int limit = 8;
      while (limit < 4096 && pick(limit < 64 ? 3 : 4) == 0) limit *= 2;
      ranks = limit == 8 ? 2 + pick(7) : limit - pick(limit / 2);
    }
    const int row_length = ranks <= 128 && pick(2) == 0 ? 2 + pick(std::min(ranks, 12)) : 0;
    return {ranks,
            std::array{1, 1, 2, 3, 8, 8, ranks}[ranks > 256 ? 4 : pick(7)],
            row_length,
            pick(2) == 0,
            pick(2) == 0,
            row_length > 0 ? 4 : 10,
            3s + 4 * response_timeout_for(ranks),
            pick(2) == 0 ? 3s : 30s,
            rule};
  }

  // Past the deadline, and at times past the minute for which monitors keep their statements.
  Clock::duration too_long() {
    return job_.shape.timeout + min_excess_ + up_to(pick(4) == 0 ? 200s : 15s);
  }

  RankSet some_hosts(int rank) {
    RankSet hosts{job_.layout->hosts[rank]};
    for (int other = 0, odds = pick(3); other < size(); other += job_.shape.ranks_per_host) {
      if (pick(4) < odds) hosts.insert(other);
    }
    return hosts;
  }

  void inject(Fault fault, int rank) {
    SimulatedNetwork& network = job_.network;
    fault_log_ += fmt::format(" fault {} at rank {} after {} ms;", static_cast<int>(fault), rank,
                              now().time_since_epoch() / 1ms);
    if (fault >= Fault::death && fault <= Fault::abort) at_fault_.insert(rank);
    only_deaths_ &=
        fault == Fault::death || fault == Fault::many_deaths || fault == Fault::suspension;
    switch (fault) {
      case Fault::suspension:
        for (const Deadline end = now() + too_long(); const int other : all_ranks()) {
          network.stop_process(other, end + up_to(100ms));
        }
        return;
      case Fault::reset:
        return network.reset_links(rank);
      case Fault::delay:
        return network.delay(40ms, now() + up_to(10s));
      case Fault::short_stop:
        return network.stop_process(rank, now() + up_to(200ms));
      case Fault::death:
        return job_.rank(rank).kill();
      case Fault::many_deaths:
        for (const int odds = 1 + pick(6); const int other : all_ranks()) {
          if (other != rank && pick(8) >= odds) continue;
          at_fault_.insert(other);
          job_.event_queue.after(up_to(20ms), [=, this] { job_.rank(other).kill(); });
        }
        return;
      case Fault::stop:
        return network.stop_process(rank, now() + too_long());
      case Fault::lateness:
        return job_.rank(rank).be_late(too_long());
      case Fault::wrong_call:
        has_wrong_call_ = true;
        return job_.rank(rank).make_a_wrong_call();
      case Fault::abort:
        return job_.rank(rank).abort();
      default:
        if (network.is_partitioned()) return;
        if (fault == Fault::short_outage)
          return network.partition(some_hosts(rank), now() + up_to(200ms), false);
        is_cut_ = true;
        return network.partition(some_hosts(rank), pick(2) == 0 ? kNever : now() + too_long(),
                                 fault == Fault::firewall);
    }
  }

  std::vector<int> all_ranks() const { return Membership::whole_job(size())->job_ranks(); }

  void fire(Trigger trigger, const std::function<void(Fault)>& action) {
    for (const auto& [when, fault] : std::exchange(triggered_faults_, {}))
      when == trigger ? action(fault) : void(triggered_faults_.emplace_back(when, fault));
  }

  void on_agreement(int rank) {
    fire(Trigger::as_a_rank_agrees, [&](Fault fault) {
      if (fault == Fault::death) {
        // The rank is in the middle of a step, so stop it now and kill it from the event queue.
        job_.network.stop_process(rank, now() + 1ms);
        job_.event_queue.after(0ms, [=, this] { inject(fault, rank); });
      } else {
        inject(fault, rank);
      }
    });
  }

  void on_error(int rank, const Error& error) {
    fire(Trigger::after_an_error, [&](Fault fault) {
      job_.event_queue.after(up_to(pick(2) == 0 ? 20ms : 2000ms),
                             [=, this] { inject(fault, pick(size())); });
    });
    if (is_cut_) return;  // Each side of a partition blames the other.
    // In a small group, or with further faults, the ranks with the right call may not be a
    // majority.
    if (error.code() == ErrorCode::mismatch && has_wrong_call_ &&
        (size() < 5 || job_.shape.row_length > 0 || at_fault_.size() > 1))
      return;
    const auto is_to_blame = [&](int culprit) {
      return at_fault_.contains(culprit) ||
             job_.rank(culprit).state() != SimulatedRank::State::running;
    };
    if (at_fault_.empty() || error.job_ranks().empty() ||
        !std::all_of(error.job_ranks().begin(), error.job_ranks().end(), is_to_blame))
      add_violation(fmt::format("rank {} blames the innocent: {}", rank, error.what()));
  }

  void on_recovery(int rank, const SimulatedGroup& before, const SimulatedGroup& after) {
    if (!recovered_.emplace(&after, &before).second && recovered_[&after] == &before) return;
    const auto descends = [](const SimulatedGroup* group, const SimulatedGroup* ancestor) {
      while (group != nullptr && group != ancestor) group = group->shrunk_from;
      return group != nullptr;
    };
    for (const auto& [other, parent] : recovered_) {
      if (!descends(other, &after) && !descends(&after, other))
        add_violation(fmt::format("two sets go on: {}, and {}",
                                  describe_ranks(other->members->job_ranks()),
                                  describe_ranks(after.members->job_ranks())));
    }
    int alive = 0;
    for (const int absent : (before.members->set() - after.members->set()).list())
      alive += job_.rank(absent).state() == SimulatedRank::State::running ? 1 : 0;
    if (alive >= after.members->size())
      add_violation(
          fmt::format("a minority goes on: rank {} and {} more", rank, after.members->size() - 1));
  }

  void add_violation(const std::string& text) {
    if (violations_.size() < 1000)
      violations_ += fmt::format("at {} ms, {}\n", now().time_since_epoch() / 1ms, text);
  }

  std::mt19937_64 random_;
  SimulatedJob job_;
  std::vector<std::pair<Trigger, Fault>> triggered_faults_;
  RankSet at_fault_;
  Clock::duration min_excess_{};
  bool is_cut_ = false;
  bool only_deaths_ = true;
  bool has_wrong_call_ = false;
  std::map<const SimulatedGroup*, const SimulatedGroup*> recovered_;
  std::map<int, std::string> final_errors_;
  std::string fault_log_;
  std::string violations_;
};

TEST(Simulation, ThePromisesHoldUnderRandomFaults) {
  const int runs = number_from_environment("SIMULATION_RUNS", scaled_down(600));
  const int first = number_from_environment("SIMULATION_SEED", 0);
  int recoveries = 0;
  int failures = 0;
  for (int seed = first; seed < first + runs && failures < 10; ++seed) {
    alarm(900);
    simulated::Run run(seed, 0);
    run.plan_at_random();
    const std::string broken = run.execute();
    EXPECT_EQ(broken, "") << "seed " << seed;
    failures += broken.empty() ? 0 : 1;
    recoveries += run.has_recovered() ? 1 : 0;
  }
  EXPECT_GE(recoveries, runs / 4);
}

TEST(Simulation, FourThousandRanksNameALateOneAndGoOn) {
  simulated::Run run(1, 4096);
  run.exceed_deadlines_by(1min);
  run.plan(Fault::stop, Trigger::during_calls);
  EXPECT_EQ(run.execute(), "");
  EXPECT_TRUE(run.has_recovered());
  // A message from each rank to all would take a hundred thousand frames a rank.
  EXPECT_LT(run.frames_per_rank(), 3000);
}

// The lax rule discounts ranks that have withdrawn or that refuse connections, without proof of
// death. A firewall makes live ranks refuse, so both sides then go on.
TEST(Simulation, TheCheckerCatchesALaxRuleForTheMajority) {
  const MaybeAliveRule lax = [](const ExcludedRanks& excluded) {
    return excluded.all - excluded.withdrawn - excluded.job.dead;
  };
  for (const MaybeAliveRule rule : {lax, MaybeAliveRule{find_maybe_alive}}) {
    std::string broken;
    for (int seed = 0; seed < 40; ++seed) {
      simulated::Run run(seed, 4, rule);
      run.plan(Fault::firewall, Trigger::during_calls);
      broken += run.execute();
    }
    for (const char* words : {"two sets go on", "a minority goes on"})
      EXPECT_EQ(broken.find(words) != std::string::npos, rule == lax) << words;
  }
}

TEST(Simulation, ARankThatIsStoppedAsItAgreesNeverGoesOnAlone) {
  for (int seed = 0; seed < scaled_down(200); ++seed) {
    simulated::Run run(seed, 3 + seed % 3);
    run.plan(Fault::abort, Trigger::during_calls);
    run.plan(Fault::stop, Trigger::as_a_rank_agrees);
    EXPECT_EQ(run.execute(), "") << "seed " << seed;
  }
}

TEST(Simulation, ASurveyReachesAllRunningRanksWithinTwoSeconds) {
  for (const int ranks : {7, 256, scaled_down(2000)}) {
    simulated::Run run(1, ranks);
    EXPECT_EQ(run.survey_beside_stopped_ranks(1500ms).size(), ranks - 3) << ranks;
  }
}

}  // namespace
}  // namespace tutti::test::simulated
