// One or two faults at random moments of random calls, then a shrink, and again. Some rounds have
// subgroups, open messages or registered memory. CHAOS_ROUNDS sets how many rounds each layout
// gets, and CHAOS_SEED where they start.

#include <unistd.h>

#include <csignal>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "core/backoff.h"
#include "core/types.h"
#include "tests/support/network.h"
#include "tests/support/scenario.h"

namespace tutti::test {
namespace {

// Ranks that are threads can have only the last three faults.
enum class Fault : uint8_t { kill, stop, pause, reset, abort, wrong_count, bad_argument };
enum class SecondFault : uint8_t { none, the_same, kill_in_recovery };

// Ranks are numbered as at the start of the job.
struct Round {
  Fault fault;
  SecondFault second;
  std::array<int, 2> victims;
  microseconds delay;
  int calls_before;  // Correct calls before the wrong one, if the fault is a wrong call.
  bool has_subgroups;
  bool keeps_subgroups;  // Until after the shrink.
  bool has_open_messages;
  Memory memory;
  uint64_t seed;

  bool is_victim(int rank) const {
    return rank == victims[0] || (second == SecondFault::the_same && rank == victims[1]);
  }
  bool kills(int rank) const {
    return (fault == Fault::kill && is_victim(rank)) ||
           (second == SecondFault::kill_in_recovery && rank == victims[1]);
  }
  bool stops(int rank) const { return fault == Fault::stop && is_victim(rank); }
  bool removes(int rank) const { return kills(rank) || stops(rank); }
};

Round draw_round(std::mt19937_64& random, const TestLayout& layout, std::vector<int> left) {
  const auto pick = [&](int count) { return static_cast<int>(random() % count); };
  std::shuffle(left.begin(), left.end(), random);
  Round round{static_cast<Fault>(layout.processes ? pick(7) : 4 + pick(3)),
              SecondFault::none,
              {left[0], left[1]},
              microseconds(pick(30'000)),
              pick(6),
              pick(2) == 0,
              pick(2) == 0,
              pick(2) == 0,
              std::array{Memory::ordinary, Memory::allocated, Memory::allocated}[pick(3)],
              random()};
  // UCX's own sockets are not ours to reset.
  if (round.fault == Fault::reset && layout.config.transport == "ucx") round.fault = Fault::kill;
  if (layout.processes && round.fault != Fault::pause && left.size() >= 4 && pick(2) == 0) {
    const bool repeats = round.fault == Fault::kill || round.fault == Fault::abort ||
                         (round.fault == Fault::stop && left.size() >= 5);
    round.second = repeats && pick(2) == 0 ? SecondFault::the_same : SecondFault::kill_in_recovery;
  }
  return round;
}

// The rounds of one job, which ends before it has too few ranks for a majority.
struct JobScript {
  JobScript(std::mt19937_64& random, const TestLayout& layout, int max_rounds)
      : ranks(3 + static_cast<int>(random() % 4)) {
    std::vector<int> left(ranks);
    std::iota(left.begin(), left.end(), 0);
    while (left.size() >= 3 && std::ssize(rounds) < max_rounds) {
      const Round& round = rounds.emplace_back(draw_round(random, layout, left));
      for (const int rank : left) {
        if (round.kills(rank)) killed.insert(rank);
      }
      std::erase_if(left, [&](int rank) { return round.removes(rank); });
    }
  }

  int ranks;
  std::vector<Round> rounds;
  std::set<int> killed;
};

class RoundRunner {
 public:
  RoundRunner(const TestLayout& layout, Communicator& comm, const Round& round, int job_rank)
      : layout_(layout),
        comm_(comm),
        round_(round),
        job_rank_(job_rank),
        members_(comm.size()),
        arena_(Arena::make(layout, comm, kMiB, round.memory)),
        random_(round.seed) {}

  // Returns false if the others went on without this rank.
  bool run() {
    prepare();
    arena_->in_graphs = layout_.device && round_.seed % 2 == 0;
    if (round_.fault == Fault::pause) {
      const std::jthread injector = begin();
      for (int i = 0; i < 10; ++i) make_a_call(i);
      finish_messages();
      return true;
    }
    expect_the_victims_blamed();
    if (round_.stops(job_rank_)) {
      expect_error(ErrorCode::timeout, {"without rank"}, [&] { comm_.shrink(); });
      return false;
    }
    restore_buffers();
    recover();
    expect_buffers_restored();
    return true;
  }

 private:
  struct Member {
    int job_rank;
    pid_t pid;
  };
  static constexpr std::byte kRestored{0x5e};

  void prepare() {
    const Member own{job_rank_, getpid()};
    comm_.allgather({&own, 1}, members_);
    if (round_.has_subgroups) half_ = comm_.split(comm_.rank() % 2);
    // On the device the first calls set up, which a short timeout would not allow.
    for (Communicator* group : {&comm_, half_ ? &*half_ : &comm_}) {
      check(*group, *arena_, {.count = 5, .exact_values = true});
      check(*group, *arena_, {.form = Form::alltoall, .count = 50, .uneven = true});
      comm_.barrier();
    }
    if (!round_.has_open_messages) return;
    const int next = (comm_.rank() + 1) % comm_.size();
    const int previous = (comm_.rank() + comm_.size() - 1) % comm_.size();
    messages_ = {comm_.recv(recv_buffer_, previous, {.async = true, .tag = 9}),
                 comm_.send(send_buffer_, next, {.async = true, .tag = 8})};
  }

  void finish_messages() {
    if (!round_.has_open_messages) return;
    std::vector<std::byte> got(send_buffer_.size());
    comm_.exchange({{send_buffer_, (comm_.rank() + 1) % comm_.size(), 9}},
                   {{got, (comm_.rank() + comm_.size() - 1) % comm_.size(), 8}});
    for (const Work& work : messages_) work.wait();
    EXPECT_EQ(recv_buffer_, send_buffer_);
    EXPECT_EQ(got, send_buffer_);
  }

  milliseconds timeout() const { return round_.fault == Fault::stop ? 1500ms : 0ms; }

  // No rank may still be preparing when the fault comes.
  std::jthread begin() {
    comm_.barrier();
    comm_.barrier({.timeout = timeout()});
    return std::jthread([this](const std::stop_token& stop) { inject(stop); });
  }

  void inject(const std::stop_token& stop) {
    std::this_thread::sleep_for(round_.delay);
    if (round_.fault == Fault::pause && job_rank_ == round_.victims[1]) {
      signal_to(round_.victims[0], SIGSTOP);
      std::this_thread::sleep_for(10 * round_.delay);
      signal_to(round_.victims[0], SIGCONT);
    }
    if (!round_.is_victim(job_rank_)) return;
    if (round_.fault <= Fault::stop)
      kill(getpid(), round_.fault == Fault::kill ? SIGKILL : SIGSTOP);
    if (round_.fault == Fault::abort) {
      if (layout_.device) hold_up_monitors(round_.delay / 1ms * 2ms);
      comm_.abort();
    }
    if (round_.fault != Fault::reset) return;
    reset_connections();
    // The monitors reconnect, and the calls may use no other connection, so the reset may cause no
    // error. Abort after a while to end the round.
    for (int i = 0; i < 30 && !stop.stop_requested(); ++i) std::this_thread::sleep_for(10ms);
    comm_.abort();
  }

  void signal_to(int job_rank, int signal) const {
    for (const Member& member : members_) {
      if (member.job_rank == job_rank) kill(member.pid, signal);
    }
  }

  void make_a_call(int index) {
    const bool is_wrong = round_.fault >= Fault::wrong_count && index == round_.calls_before;
    std::mt19937_64 random(random_());
    Communicator& group = half_ && random() % 2 == 0 && !is_wrong ? *half_ : comm_;
    Scenario scenario = Scenario::random(random, group.size(), 200 * kKiB, !layout_.in_rank_order);
    scenario.timeout = timeout();
    if (is_wrong) scenario.uneven = false;
    if (is_wrong && round_.is_victim(job_rank_)) {
      ++scenario.count;
      if (round_.fault == Fault::bad_argument) {
        EXPECT_THROW(comm_.broadcast(arena_->buffer<int>(0, 1), -1), Error);
        return;
      }
    }
    check(group, *arena_, scenario);
    if (round_.has_open_messages && index % 3 == 0) {
      comm_.exchange({{send_buffer_, (comm_.rank() + 1) % comm_.size()}},
                     {{exchange_buffer_, any_source}}, {.timeout = timeout()});
    }
  }

  void expect_the_victims_blamed() try {
    const std::jthread injector = begin();
    for (int call = 0; !testing::Test::HasFailure(); ++call) make_a_call(call);
  } catch (const Error& error) {
    static constexpr std::array kCodes{
        ErrorCode::peer_lost, ErrorCode::timeout,  ErrorCode::timeout, ErrorCode::aborted,
        ErrorCode::aborted,   ErrorCode::mismatch, ErrorCode::mismatch};
    const std::vector<int>& blamed = error.job_ranks();
    const auto count = [&](auto holds) {
      return std::count_if(blamed.begin(), blamed.end(), holds);
    };
    // A slow rank may first hear of the death during the others' recovery.
    if (error.code() == ErrorCode::peer_lost && !blamed.empty() &&
        count([&](int rank) { return round_.kills(rank); }) == std::ssize(blamed))
      return;
    const auto victims_blamed = count([&](int rank) { return round_.is_victim(rank); });
    // A broken connection has two ends.
    if (round_.fault == Fault::reset && error.code() == ErrorCode::peer_lost &&
        victims_blamed == 1 && blamed.size() == 2)
      return;
    EXPECT_STREQ(name(error.code()), name(kCodes[static_cast<size_t>(round_.fault)]))
        << error.what();
    EXPECT_TRUE(victims_blamed > 0 && victims_blamed == std::ssize(blamed)) << error.what();
  }

  void restore_buffers() {
    std::fill_n(arena_->image, arena_->size, kRestored);
    arena_->upload(arena_->size);
    std::fill(exchange_buffer_.begin(), exchange_buffer_.end(), kRestored);
  }

  void recover() {
    const std::jthread killer([&] {
      if (!round_.kills(job_rank_)) return;
      std::this_thread::sleep_for(round_.delay / 8);
      kill(getpid(), SIGKILL);
    });
    // CUDA stops all threads' launches while one frees memory, and the other half may be in a call.
    const bool may_free = layout_.processes || !layout_.device;
    if (!round_.keeps_subgroups && may_free) half_.reset();
    std::vector<int> left;
    for (const Member& member : members_) left.push_back(member.job_rank);
    std::vector<int> expected = left;
    std::erase_if(expected, [&](int rank) { return round_.removes(rank); });
    while (true) {
      comm_ = comm_.shrink();
      std::vector<int> kept = comm_.parent_ranks();
      for (int& rank : kept) rank = left[rank];
      left = kept;
      if (left.size() <= expected.size()) break;
      EXPECT_EQ(expect_error(ErrorCode::peer_lost, {},
                             [&] {
                               while (true) comm_.barrier();
                             })
                    .job_ranks(),
                std::vector{round_.victims[1]});
    }
    ASSERT_EQ(left, expected);
  }

  // Also after the stopped ranks have gone on with what they were doing.
  void expect_buffers_restored() {
    for (const Work& work : messages_) EXPECT_THROW(work.wait(), Error);
    comm_.barrier();
    for (const int victim : round_.victims) {
      if (round_.stops(victim) && comm_.rank() == 0) signal_to(victim, SIGCONT);
    }
    std::this_thread::sleep_for(round_.fault == Fault::stop ? 100ms : 1ms);
    comm_.barrier();
    arena_->download(arena_->size);
    EXPECT_EQ(std::count(arena_->image, arena_->image + arena_->size, kRestored), arena_->size);
    EXPECT_EQ(std::count(exchange_buffer_.begin(), exchange_buffer_.end(), kRestored),
              exchange_buffer_.size());
  }

  const TestLayout& layout_;
  Communicator& comm_;
  const Round& round_;
  int job_rank_;
  std::vector<Member> members_;
  std::vector<std::byte> recv_buffer_{40'000};
  std::vector<std::byte> exchange_buffer_{40'000};
  std::vector<std::byte> send_buffer_{40'000, std::byte{7}};
  std::vector<Work> messages_;
  std::optional<Communicator> half_;
  std::unique_ptr<Arena> arena_;
  std::mt19937_64 random_;
};

using Chaos = LayoutTest;

TEST_P(Chaos, NoHangNoWrongValueAndNoWrongCulprit) {
  const int rounds = number_from_environment("CHAOS_ROUNDS", 8);
  int seed = number_from_environment("CHAOS_SEED", 100 * static_cast<int>(GetParam().name.size()));
  for (int done = 0; done < rounds && !HasFailure(); ++seed) {
    alarm(900);
    std::mt19937_64 random(seed);
    const JobScript script(random, GetParam(), std::min(rounds - done, 10));
    SCOPED_TRACE(fmt::format("seed {}", seed));
    run_ranks(
        GetParam(), script.ranks,
        [&](Communicator& comm) {
          const int job_rank = comm.rank();
          for (const Round& round : script.rounds) {
            SCOPED_TRACE(fmt::format("round {}, faults {} and {} at ranks {}",
                                     &round - script.rounds.data(), static_cast<int>(round.fault),
                                     static_cast<int>(round.second),
                                     fmt::join(round.victims, " and ")));
            if (!RoundRunner(GetParam(), comm, round, job_rank).run()) return;
          }
          check(comm, *Arena::make(GetParam(), comm, kMiB), {.count = 1001, .exact_values = true});
          comm.barrier();
        },
        seed % 2 == 0 && !GetParam().device ? shrink_chunks : nullptr, script.killed);
    done += static_cast<int>(script.rounds.size());
  }
}

IN_EVERY_LAYOUT(Chaos);

}  // namespace
}  // namespace tutti::test
