// A fault at a random moment of random calls, then a shrink, and again. CHAOS_ROUNDS sets how many
// rounds each venue gets, and CHAOS_SEED where they start.

#include <csignal>
#include <numeric>
#include <thread>

#include "core/backoff.h"
#include "core/settings.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

enum class Fault : uint8_t { kill, stop, pause, abort, wrong_count, bad_argument };

struct Round {
  Fault fault;
  int victim;
  microseconds delay;
  int calls_before;  // A wrong call.
  uint64_t seed;

  bool removes() const { return fault <= Fault::stop; }
};

// The rounds of one job, which ends before it has too few ranks for a majority.
struct Life {
  Life(std::mt19937_64& random, bool processes, int most_rounds)
      : ranks(3 + static_cast<int>(random() % 4)) {
    std::vector<int> left(ranks);
    std::iota(left.begin(), left.end(), 0);
    while (left.size() >= 3 && std::ssize(rounds) < most_rounds) {
      const Round round{static_cast<Fault>(processes ? random() % 6 : 3 + random() % 3),
                        static_cast<int>(random() % left.size()), microseconds(random() % 30'000),
                        static_cast<int>(random() % 6), random()};
      rounds.push_back(round);
      if (round.fault == Fault::kill) killed.insert(left[round.victim]);
      if (round.removes()) left.erase(left.begin() + round.victim);
    }
  }

  int ranks;
  std::vector<Round> rounds;
  std::set<int> killed;
};

class Player {
 public:
  Player(const Venue& venue, Communicator& comm, Arena& arena, const Round& round)
      : venue_(venue),
        comm_(comm),
        arena_(arena),
        round_(round),
        random_(round.seed),
        is_victim_(comm.rank() == round.victim) {}

  // False once this rank is out.
  bool play() {
    std::array pid{getpid()};
    comm_.broadcast(pid, round_.victim);
    check(comm_, arena_, {.count = 5, .tame = true});
    // On the device, the first message of a pair sets it up, which a short timeout would not allow.
    check(comm_, arena_, {.form = Form::alltoall, .count = 50, .uneven = true});
    const bool resumes = comm_.rank() == (round_.victim + 1) % comm_.size();
    {
      std::jthread saboteur;
      // No rank may still be in the calls above when the fault comes.
      const auto begin = [&] {
        comm_.barrier({.timeout = next().timeout});
        saboteur = std::jthread([&] { sabotage(pid[0], resumes); });
      };
      comm_.barrier();
      if (round_.fault == Fault::pause) {
        begin();
        for (int i = 0; i < 10; ++i) check(comm_, arena_, next());
        return true;
      }
      expect_the_victim_blamed(begin);
    }
    if (is_victim_ && round_.removes()) {
      expect_error(ErrorCode::timeout, {"without rank"}, [&] { comm_.shrink(); });
      return false;
    }
    std::vector<int> expected(comm_.size());
    std::iota(expected.begin(), expected.end(), 0);
    if (round_.removes()) expected.erase(expected.begin() + round_.victim);
    comm_ = comm_.shrink();
    EXPECT_EQ(comm_.parent_ranks(), expected);
    if (round_.fault == Fault::stop && resumes) kill(pid[0], SIGCONT);
    return true;
  }

 private:
  Scenario next() {
    Scenario scenario = Scenario::random(random_, comm_.size(), 200 * kKiB, !venue_.in_rank_order);
    if (round_.fault == Fault::stop) scenario.timeout = 1500ms;
    return scenario;
  }

  void sabotage(pid_t victim, bool resumes) {
    std::this_thread::sleep_for(round_.delay);
    if (round_.fault == Fault::pause && resumes) {
      kill(victim, SIGSTOP);
      std::this_thread::sleep_for(10 * round_.delay);
      kill(victim, SIGCONT);
    }
    if (is_victim_ && round_.fault == Fault::abort) comm_.abort();
    if (is_victim_ && round_.removes())
      kill(victim, round_.fault == Fault::kill ? SIGKILL : SIGSTOP);
  }

  void expect_the_victim_blamed(const std::function<void()>& begin) {
    static constexpr std::array kCodes{ErrorCode::peer_lost, ErrorCode::timeout,
                                       ErrorCode::timeout,   ErrorCode::aborted,
                                       ErrorCode::mismatch,  ErrorCode::mismatch};
    const Error error = expect_error(kCodes[static_cast<size_t>(round_.fault)], {}, [&] {
      begin();
      for (int call = 0;; ++call) {
        Scenario scenario = next();
        if (round_.fault >= Fault::wrong_count && call == round_.calls_before) {
          scenario.uneven = false;
          scenario.count += is_victim_ ? 1 : 0;
          if (round_.fault == Fault::bad_argument && is_victim_) {
            EXPECT_THROW(comm_.broadcast(arena_.buffer<int>(0, 1), -1), Error);
            continue;
          }
        }
        check(comm_, arena_, scenario);
      }
    });
    EXPECT_EQ(error.ranks(), std::vector{round_.victim}) << error.what();
  }

  const Venue& venue_;
  Communicator& comm_;
  Arena& arena_;
  const Round& round_;
  std::mt19937_64 random_;
  bool is_victim_;
};

int setting(const char* name, int otherwise) {
  const auto text = variable(name);
  return text ? parse_integer(name, *text, 0, 1 << 30) : otherwise;
}

using Chaos = VenueTest;

TEST_P(Chaos, NoHangNoWrongValueAndNoWrongCulprit) {
  const int rounds = setting("CHAOS_ROUNDS", 6);
  int seed = setting("CHAOS_SEED", 100 * static_cast<int>(GetParam().name.size()));
  for (int done = 0; done < rounds && !HasFailure(); ++seed) {
    std::mt19937_64 random(seed);
    const Life life(random, GetParam().processes, std::min(rounds - done, 10));
    run_ranks(
        GetParam(), life.ranks,
        [&](Communicator& comm) {
          const auto arena = Arena::make(GetParam(), comm, kMiB);
          for (const Round& round : life.rounds) {
            SCOPED_TRACE(fmt::format("seed {}, round {}, fault {}", seed,
                                     &round - life.rounds.data(), static_cast<int>(round.fault)));
            if (!Player(GetParam(), comm, *arena, round).play()) return;
          }
          check(comm, *arena, {.count = 1001, .tame = true});
          comm.barrier();
        },
        seed % 2 == 0 && !GetParam().device ? shrink_chunks : nullptr, life.killed);
    done += static_cast<int>(life.rounds.size());
  }
}

IN_EVERY_VENUE(Chaos);

}  // namespace
}  // namespace tutti::test
