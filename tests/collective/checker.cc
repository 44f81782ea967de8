#include "tests/collective/checker.h"

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <tuple>

#include <fmt/format.h>

#include "core/hash.h"

namespace tutti::test {
namespace {

using Kind = Step::Kind;

// What an element holds. Each input has a random 64-bit weight, so the sum of the weights tells
// which inputs are in it and how often.
struct Symbol {
  uint64_t inputs = 0;
  uint64_t expression = 0;  // A hash of the order and grouping of the additions.
  int divisions = 0;        // How often an average would have been divided.
  bool written = false;

  static Symbol input(int rank, size_t index) {
    const uint64_t weight = mix(mix(rank + 1, 0x5eed), index);
    return {weight, weight};
  }
  void add(const Symbol& next) {
    *this = {inputs + next.inputs, mix(expression + 1, mix(next.expression, 1)),
             divisions + next.divisions, true};
  }
};

struct Rank {
  std::vector<Symbol> in;
  std::vector<Symbol> out;  // Unused where the schedule works in place.
  size_t round = 0;
  // The rest describes the steps of the current round.
  std::vector<bool> matched{};
  size_t unmatched = 0;
  std::vector<std::vector<Symbol>> received{};
  std::vector<std::tuple<int, bool, size_t>> by_peer{};  // Peer, whether it is a send, and step.
};

// Runs all ranks in one thread. A message passes only while its sender and its receiver are both in
// the round that has it, so a schedule that relies on buffering deadlocks.
class SymbolicExecutor {
 public:
  SymbolicExecutor(const CollShape& shape, const std::vector<Schedule>& schedules)
      : shape_(shape),
        schedules_(schedules),
        in_place_(shape_.reduces() || shape_.to == Role::all) {
    const size_t size = shape_.has_parts() ? shape_.part(shape_.ranks - 1).begin +
                                                 shape_.part(shape_.ranks - 1).size
                                           : shape_.bytes;
    for (int rank = 0; rank < shape_.ranks; ++rank) {
      Rank& state = ranks_.emplace_back(
          Rank{std::vector<Symbol>(size), std::vector<Symbol>(in_place_ ? 0 : size)});
      for (size_t i = 0; i < size; ++i) state.in[i] = Symbol::input(rank, i);
      begin_round(rank);
    }
  }

  void run() {
    for (bool moved = true; moved;) {
      moved = false;
      for (int rank = 0; rank < shape_.ranks; ++rank) moved |= advance(rank);
    }
    for (int rank = 0; rank < shape_.ranks; ++rank) require(is_done(rank), rank, "deadlock");
  }

  void check_results(bool in_rank_order) {
    for (int source = 0; source < shape_.out_parts(); ++source) {
      for (int target = 0; target < shape_.in_parts(); ++target)
        check_part(shape_.from == Role::root ? shape_.root : source, target, in_rank_order);
    }
  }

 private:
  void require(bool holds, int rank, const char* fault) const {
    if (!holds)
      throw std::logic_error(
          fmt::format("{} on rank {} in round {}", fault, rank, ranks_[rank].round));
  }
  bool is_done(int rank) const { return ranks_[rank].round == schedules_[rank].rounds(); }
  std::span<const Step> steps(int rank) const {
    return is_done(rank) ? std::span<const Step>() : schedules_[rank][ranks_[rank].round];
  }
  std::vector<Symbol>& output(int rank) { return in_place_ ? ranks_[rank].in : ranks_[rank].out; }

  void begin_round(int rank) {
    Rank& state = ranks_[rank];
    const auto round = steps(rank);
    state.matched.assign(round.size(), false);
    state.unmatched = round.size();
    state.received.assign(round.size(), {});
    state.by_peer.clear();
    std::vector<std::pair<size_t, size_t>> receive_ranges;
    for (size_t i = 0; i < round.size(); ++i) {
      const Step& step = round[i];
      require(step.peer >= 0 && step.peer < shape_.ranks && step.peer != rank, rank, "a bad peer");
      require(step.range.begin + step.range.size <= state.in.size(), rank, "a range out of bounds");
      // The executor reads the input for a `from_input` step, and otherwise what earlier steps
      // wrote.
      for (size_t at = 0; at < step.range.size && shape_.reduces() && step.kind != Kind::receive;
           ++at)
        require(step.from_input != state.in[step.range.begin + at].written, rank,
                "a stale or unset range");
      state.by_peer.emplace_back(step.peer, step.kind == Kind::send, i);
      if (step.kind == Kind::receive)
        receive_ranges.emplace_back(step.range.begin, step.range.begin + step.range.size);
    }
    std::sort(state.by_peer.begin(), state.by_peer.end());
    // A receive writes at once, so nothing else in the round may touch its range.
    std::sort(receive_ranges.begin(), receive_ranges.end());
    for (size_t i = 1; i < receive_ranges.size(); ++i)
      require(receive_ranges[i - 1].second <= receive_ranges[i].first, rank,
              "receives that overlap");
    for (const Step& step : round) {
      if (step.kind == Kind::receive || !in_place_) continue;
      const auto after = std::lower_bound(receive_ranges.begin(), receive_ranges.end(),
                                          std::pair(step.range.begin + step.range.size, size_t{0}));
      require(after == receive_ranges.begin() || after[-1].second <= step.range.begin, rank,
              "a receive into a range in use");
    }
  }

  // The first unmatched step of `rank` that sends to `peer`.
  std::optional<size_t> next_send(int rank, int peer) const {
    const Rank& state = ranks_[rank];
    for (auto at = std::lower_bound(state.by_peer.begin(), state.by_peer.end(),
                                    std::tuple(peer, true, size_t{0}));
         at != state.by_peer.end() && std::get<0>(*at) == peer; ++at) {
      if (!state.matched[std::get<2>(*at)]) return std::get<2>(*at);
    }
    return std::nullopt;
  }

  bool advance(int rank) {
    if (is_done(rank)) return false;
    Rank& state = ranks_[rank];
    const size_t before = state.unmatched;
    for (const auto& [peer, sends, index] : state.by_peer) {
      const auto send = sends || state.matched[index] ? std::nullopt : next_send(peer, rank);
      if (!send) continue;
      const Range from = steps(peer)[*send].range;
      require(from.size == steps(rank)[index].range.size, rank,
              "a send and a receive of different sizes");
      state.received[index].assign(ranks_[peer].in.data() + from.begin,
                                   ranks_[peer].in.data() + from.begin + from.size);
      state.matched[index] = ranks_[peer].matched[*send] = true;
      --state.unmatched;
      --ranks_[peer].unmatched;
    }
    if (state.unmatched > 0) return state.unmatched < before;
    end_round(rank);
    ++state.round;
    begin_round(rank);
    return true;
  }

  void end_round(int rank) {
    const auto round = steps(rank);
    const auto& received = ranks_[rank].received;
    std::vector<size_t> reduces;
    for (size_t i = 0; i < round.size(); ++i) {
      if (round[i].kind == Kind::receive)
        std::copy(received[i].begin(), received[i].end(), &output(rank)[round[i].range.begin]);
      if (round[i].kind == Kind::reduce) reduces.push_back(i);
    }
    for (auto next = reduces.begin(); next != reduces.end();) {
      const Step& first = round[*next];
      Symbol* own = &output(rank)[first.range.begin];
      std::vector<std::pair<int, const Symbol*>> operands{{rank, own}};
      for (; next != reduces.end() && round[*next].range.begin == first.range.begin; ++next) {
        require(round[*next].range.size == first.range.size, rank,
                "a reduction of different sizes");
        operands.emplace_back(round[*next].peer, received[*next].data());
      }
      std::sort(operands.begin(), operands.end());
      for (size_t i = 0; i < first.range.size; ++i) {
        Symbol total = operands[0].second[i];
        for (size_t operand = 1; operand < operands.size(); ++operand)
          total.add(operands[operand].second[i]);
        require(total.divisions == 0, rank, "a sum of something already divided");
        total.divisions = first.is_final ? 1 : 0;
        own[i] = total;
      }
    }
  }

  void check_part(int source, int part, bool in_rank_order) {
    // In place, a part stays where it is in the whole vector.
    const size_t from = shape_.in_offset(part) + (in_place_ ? shape_.out_offset(source) : 0);
    const size_t to = in_place_ ? from : shape_.out_offset(source);
    const int first = shape_.to == Role::all ? 0 : shape_.to == Role::root ? shape_.root : part;
    for (size_t i = 0; i < shape_.length(source, part); ++i) {
      Symbol expected = Symbol::input(source, from + i);
      for (int rank = 1; rank < shape_.ranks && shape_.reduces(); ++rank)
        expected.add(Symbol::input(rank, from + i));
      for (int target = first; target < (shape_.to == Role::all ? shape_.ranks : first + 1);
           ++target) {
        if (!in_place_ && target == source) continue;  // The route copies that itself.
        const Symbol& got = output(target)[to + i];
        require(got.inputs == expected.inputs, target, "a contribution missing or repeated");
        require(got.divisions == (shape_.reduces() && shape_.ranks > 1 ? 1 : 0), target,
                "an average not divided once");
        require(got.expression == (in_rank_order ? expected : output(first)[to + i]).expression,
                target, "a different order of additions");
      }
    }
  }

  const CollShape& shape_;
  const std::vector<Schedule>& schedules_;
  bool in_place_;
  std::vector<Rank> ranks_;
};

}  // namespace

std::string find_fault(const CollShape& shape, const std::vector<Schedule>& schedules,
                       bool in_rank_order) {
  try {
    SymbolicExecutor executor(shape, schedules);
    executor.run();
    executor.check_results(in_rank_order);
    return {};
  } catch (const std::logic_error& fault) {
    return fault.what();
  }
}

}  // namespace tutti::test
