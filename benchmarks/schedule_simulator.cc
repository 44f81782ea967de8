#include "benchmarks/schedule_simulator.h"

#include <algorithm>
#include <deque>
#include <map>

namespace tutti {
namespace {

// Above this many steps over all ranks, only a sample of ranks is simulated, to bound time and
// memory.
constexpr size_t kMaxSteps = 3'000'000;
constexpr int kSampledRanks = 32;

// One rank's position in its schedule, and its clock in microseconds.
struct SimRank {
  Schedule schedule;
  size_t round = 0;
  double now = 0;        // When the round began.
  double sends_end = 0;  // When its sends have left.
  bool has_sent = false;
  std::multimap<int, double> inbox{};  // By sender: when a message starts to arrive.

  // Sends the round's messages back to back. Calls `post(peer, time at which it starts to arrive)`.
  template <class Post>
  void send(const Costs& costs, Post post) {
    sends_end = now;
    for (const Step& step : schedule[round]) {
      if (step.kind != Step::Kind::send) continue;
      sends_end += costs.message;
      post(step.peer, sends_end + costs.latency);
      sends_end += static_cast<double>(step.range.size) * costs.byte;
    }
  }

  // Ends the round. `start_of(peer)` says when that peer's next message starts to arrive.
  template <class StartOf>
  void receive(const Costs& costs, StartOf start_of) {
    std::vector<std::pair<double, const Step*>> messages;
    for (const Step& step : schedule[round]) {
      if (step.kind != Step::Kind::send) messages.emplace_back(start_of(step.peer), &step);
    }
    std::sort(messages.begin(), messages.end());
    double link_free_at = 0;
    for (const auto& [start, step] : messages) {
      const auto bytes = static_cast<double>(step->range.size);
      link_free_at = std::max(link_free_at, start) + bytes * costs.byte;
      now = std::max(link_free_at,
                     now + (step->kind == Step::Kind::reduce ? bytes * costs.reduced : 0));
    }
    now = std::max(now, sends_end);
    ++round;
  }

  // Whether the peers have sent all that this round receives.
  bool has_messages() const {
    std::map<int, size_t> needed;
    return std::all_of(schedule[round].begin(), schedule[round].end(), [&](const Step& step) {
      if (step.kind == Step::Kind::send) return true;
      return std::distance(inbox.lower_bound(step.peer), inbox.upper_bound(step.peer)) >
             static_cast<ptrdiff_t>(needed[step.peer]++);
    });
  }
};

// Runs each rank until it lacks a message, and resumes it when one is posted. Returns the time at
// which the last rank finishes.
double simulate_all(std::vector<SimRank>& sim_ranks, const Costs& costs) {
  std::deque<int> ready;
  std::vector<bool> is_ready(sim_ranks.size(), true);
  for (int rank = 0; rank < std::ssize(sim_ranks); ++rank) ready.push_back(rank);
  double end = 0;
  for (; !ready.empty(); ready.pop_front()) {
    const int rank = ready.front();
    is_ready[rank] = false;
    SimRank& sim_rank = sim_ranks[rank];
    while (sim_rank.round < sim_rank.schedule.rounds()) {
      if (!std::exchange(sim_rank.has_sent, true)) {
        sim_rank.send(costs, [&](int peer, double start) {
          sim_ranks[peer].inbox.emplace(rank, start);
          if (!is_ready[peer]) ready.push_back(peer);
          is_ready[peer] = true;
        });
      }
      if (!sim_rank.has_messages()) break;
      sim_rank.receive(costs, [&](int peer) {
        return sim_rank.inbox.extract(sim_rank.inbox.lower_bound(peer)).mapped();
      });
      sim_rank.has_sent = false;
    }
    end = std::max(end, sim_rank.now);
  }
  return end;
}

Simulated simulate_chunk(const AlgorithmChoice& choice, const CollShape& shape,
                         const Costs& costs) {
  std::vector<SimRank> sim_ranks(shape.ranks);
  size_t steps = 0;
  for (int rank = 0; rank < shape.ranks && steps <= kMaxSteps; ++rank) {
    Schedule& schedule = sim_ranks[rank].schedule;
    build_schedule(schedule, choice, shape, rank);
    for (size_t round = 0; round < schedule.rounds(); ++round) steps += schedule[round].size();
  }
  if (steps <= kMaxSteps) return {simulate_all(sim_ranks, costs)};

  double end = 0;
  for (int sample = 0; sample < kSampledRanks; ++sample) {
    SimRank sim_rank;
    build_schedule(sim_rank.schedule, choice, shape,
                   (shape.root + sample * shape.ranks / kSampledRanks) % shape.ranks);
    while (sim_rank.round < sim_rank.schedule.rounds()) {
      sim_rank.send(costs, [](int, double) {});
      sim_rank.receive(costs, [&](int) { return sim_rank.now + costs.message + costs.latency; });
    }
    end = std::max(end, sim_rank.now);
  }
  return {end, true};
}

}  // namespace

Simulated simulate(const AlgorithmChoice& choice, const CollShape& shape, const Costs& costs) {
  const size_t chunk_bytes = chunk_bytes_of(choice, shape);
  const size_t full_chunks = shape.bytes / chunk_bytes;
  Simulated total;
  for (const auto& [at, times] :
       {std::pair(size_t{0}, full_chunks), std::pair(full_chunks * chunk_bytes, size_t{1})}) {
    if (times == 0 || at == shape.bytes) continue;
    const Simulated one = simulate_chunk(choice, shape.chunk(at, chunk_bytes), costs);
    total = {total.microseconds + one.microseconds * static_cast<double>(times),
             total.sampled || one.sampled};
  }
  return total;
}

}  // namespace tutti
