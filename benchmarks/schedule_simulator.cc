#include "benchmarks/schedule_simulator.h"

#include <algorithm>
#include <deque>
#include <map>

namespace tutti {
namespace {

constexpr size_t kMostSteps = 3'000'000;
constexpr int kSamples = 32;

struct Player {
  Schedule schedule;
  size_t round = 0;
  double now = 0;        // When the round began.
  double sends_end = 0;  // When its sends have left.
  bool has_sent = false;
  std::multimap<int, double> inbox{};  // By sender: when a message starts to arrive.

  // Calls `post(peer, when the message starts to arrive)`.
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
    double link = 0;
    for (const auto& [start, step] : messages) {
      const auto bytes = static_cast<double>(step->range.size);
      link = std::max(link, start) + bytes * costs.byte;
      now = std::max(link, now + (step->kind == Step::Kind::reduce ? bytes * costs.reduced : 0));
    }
    now = std::max(now, sends_end);
    ++round;
  }

  bool has_mail() const {
    std::map<int, size_t> needed;
    return std::all_of(schedule[round].begin(), schedule[round].end(), [&](const Step& step) {
      if (step.kind == Step::Kind::send) return true;
      return std::distance(inbox.lower_bound(step.peer), inbox.upper_bound(step.peer)) >
             static_cast<ptrdiff_t>(needed[step.peer]++);
    });
  }
};

double play_all(std::vector<Player>& players, const Costs& costs) {
  std::deque<int> ready;
  std::vector<bool> is_ready(players.size(), true);
  for (int rank = 0; rank < std::ssize(players); ++rank) ready.push_back(rank);
  double end = 0;
  for (; !ready.empty(); ready.pop_front()) {
    const int rank = ready.front();
    is_ready[rank] = false;
    Player& player = players[rank];
    while (player.round < player.schedule.rounds()) {
      if (!std::exchange(player.has_sent, true)) {
        player.send(costs, [&](int peer, double start) {
          players[peer].inbox.emplace(rank, start);
          if (!is_ready[peer]) ready.push_back(peer);
          is_ready[peer] = true;
        });
      }
      if (!player.has_mail()) break;
      player.receive(costs, [&](int peer) {
        return player.inbox.extract(player.inbox.lower_bound(peer)).mapped();
      });
      player.has_sent = false;
    }
    end = std::max(end, player.now);
  }
  return end;
}

Simulated play_window(const Recipe& recipe, const Geometry& geometry, const Costs& costs) {
  std::vector<Player> players(geometry.ranks);
  size_t steps = 0;
  for (int rank = 0; rank < geometry.ranks && steps <= kMostSteps; ++rank) {
    Schedule& schedule = players[rank].schedule;
    build_schedule(schedule, recipe, geometry, rank);
    for (size_t round = 0; round < schedule.rounds(); ++round) steps += schedule[round].size();
  }
  if (steps <= kMostSteps) return {play_all(players, costs)};

  double end = 0;
  for (int sample = 0; sample < kSamples; ++sample) {
    Player player;
    build_schedule(player.schedule, recipe, geometry,
                   (geometry.root + sample * geometry.ranks / kSamples) % geometry.ranks);
    while (player.round < player.schedule.rounds()) {
      player.send(costs, [](int, double) {});
      player.receive(costs, [&](int) { return player.now + costs.message + costs.latency; });
    }
    end = std::max(end, player.now);
  }
  return {end, true};
}

}  // namespace

Simulated simulate(const Recipe& recipe, const Geometry& geometry, const Costs& costs) {
  const size_t piece = window_for(recipe, geometry);
  const size_t whole = geometry.bytes / piece;
  Simulated total;
  for (const auto& [at, times] :
       {std::pair(size_t{0}, whole), std::pair(whole * piece, size_t{1})}) {
    if (times == 0 || at == geometry.bytes) continue;
    const Simulated one = play_window(recipe, geometry.window(at, piece), costs);
    total = {total.microseconds + one.microseconds * static_cast<double>(times),
             total.sampled || one.sampled};
  }
  return total;
}

}  // namespace tutti
