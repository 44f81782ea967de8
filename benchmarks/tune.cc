// --tune: each route and algorithm is forced on a communicator of its own, and timed.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>

#include "benchmarks/rank.h"
#include "benchmarks/shapes.h"
#include "benchmarks/timer.h"
#include "collective/schedules/algorithms.h"
#include "core/error.h"
#include "core/tuning_table.h"

namespace tutti::bench {
namespace {

// The speedup over the default that a candidate needs. A smaller one could be noise.
constexpr double kMinGain = 1.1;

using Candidate = std::pair<RouteKind, Algorithm>;
constexpr Candidate kDefault{RouteKind::automatic, Algorithm::automatic};

std::string describe(Candidate candidate) {
  return fmt::format("{}/{}", name(candidate.first), name(candidate.second));
}

class Tuner {
 public:
  Tuner(const Flags& flags, Communicator& comm)
      : flags_(flags),
        comm_(comm),
        hosts_(detail::count_hosts(comm)),
        machine_(Machine::make(flags, comm)) {}

  bool run() {
    if (comm_.size() < 2) throw_invalid("--tune needs two ranks or more");
    if (std::none_of(flags_.kinds.begin(), flags_.kinds.end(), tunable_shape))
      throw_invalid("--tune: {} has no choices of its own", name(flags_.kinds[0]));
    // Read the table and try a write first, so that a bad file fails before the timing.
    if (comm_.rank() == 0) {
      if (std::filesystem::exists(flags_.tune)) table_ = TuningTable::read(flags_.tune, "--tune");
      std::filesystem::remove(write_temporary());
    }
    for (const Kind kind : flags_.kinds) {
      if (tunable_shape(kind)) tune(kind);
    }
    if (comm_.rank() == 0 && timer_.all_correct()) {
      std::filesystem::rename(write_temporary(), std::filesystem::weakly_canonical(flags_.tune));
      fmt::print("# Wrote {}; name it in TUTTI_TUNING\n", in_quotes(flags_.tune));
    }
    comm_.barrier();
    return timer_.all_correct();
  }

 private:
  std::string write_temporary() const {
    std::string path = std::filesystem::weakly_canonical(flags_.tune).string() + ".draft";
    if (!(std::ofstream(path) << table_.to_json() << std::flush))
      fail_errno("write " + in_quotes(flags_.tune));
    return path;
  }

  std::vector<Candidate> candidates_for(Kind kind) const {
    using enum RouteKind;
    CollShape shape = tunable_shape(kind).value();
    shape.ranks = comm_.size();
    std::vector<Candidate> candidates{kDefault};
    if (hosts_ == 1 && !shape.has_parts())
      candidates.insert(candidates.end(),
                        {{automatic, Algorithm::one_shot}, {automatic, Algorithm::two_shot}});
    if (hosts_ > 1 || !flags_.cuda) {
      for (const Algorithm algorithm : algorithms_for(shape, false))
        candidates.emplace_back(hosts_ > 1 ? automatic : network, algorithm);
    }
    if (flags_.cuda)
      candidates.insert(candidates.end(), {{staged, Algorithm::automatic},
                                           {nccl, Algorithm::automatic},
                                           {pinned, Algorithm::automatic}});
    return candidates;
  }

  // Connects a communicator that forces `candidate`, on first use. Returns null on all ranks if
  // any rank cannot use the candidate.
  Backend* backend_for(Candidate candidate) {
    const auto [found, is_new] = backends_.try_emplace(candidate);
    auto& [comm, backend] = found->second;
    if (!is_new) return backend.get();
    const auto allgather = [&](const void* own, void* all, size_t bytes, milliseconds /*timeout*/) {
      comm_.allgather({own, bytes, DataType::u8}, {all, bytes * comm_.size(), DataType::u8});
      return true;
    };
    std::array works{true};
    try {
      comm = detail::connect_through(comm_.rank(), comm_.size(), allgather,
                                     {.route = name(candidate.first),
                                      .algorithm = name(candidate.second),
                                      .max_blocks = flags_.max_blocks});
      if (flags_.cuda) comm->prepare({machine_->location().index()});
    } catch (const Error& error) {
      if (candidate == kDefault) throw;
      if (comm_.rank() == 0)
        fmt::print("# Without {}: {}\n", describe(candidate), message_of(error));
      works[0] = false;
    }
    comm_.allreduce(works, {.op = Op::min});
    if (works[0]) backend = make_tutti({flags_, *comm, machine_->ranks_on_gpu()});
    return backend.get();
  }

  void tune(Kind kind) {
    Case row{kind, flags_.types[0], flags_.ops[0], flags_.root, comm_.rank(), comm_.size(), 0};
    row.stream = machine_->stream();
    Rule rule{comm_.size(), hosts_, flags_.cuda, name(kind)};
    std::erase_if(table_.rules, [&](const Rule& old) { return old.subject() == rule.subject(); });
    std::vector<Candidate> candidates = candidates_for(kind);
    std::erase_if(candidates,
                  [&](Candidate candidate) { return backend_for(candidate) == nullptr; });

    std::vector<size_t> sizes = flags_.sizes;
    std::sort(sizes.begin(), sizes.end());
    // The winner at one size may be very slow far from that size, so the rules extend only a factor
    // of 2 beyond the timed range. Between two timed sizes, a rule starts at their geometric mean.
    std::optional<Candidate> previous;
    size_t previous_bytes = 0;
    const auto add = [&](size_t from_bytes, Candidate candidate) {
      rule.from_bytes = from_bytes;
      std::tie(rule.route, rule.algorithm) = candidate;
      if (std::exchange(previous, candidate) != candidate) table_.rules.push_back(rule);
    };
    for (const size_t size : sizes) {
      row.resize(size);
      const size_t bytes = row.part_bytes();
      if (bytes == previous_bytes) continue;
      const double halfway =
          std::sqrt(static_cast<double>(previous_bytes) * static_cast<double>(bytes));
      add(previous ? static_cast<size_t>(std::ceil(halfway)) : bytes / 2,
          find_best(workspace_.bind(row, !row.is_only_out_of_place()), candidates));
      previous_bytes = bytes;
    }
    add(2 * previous_bytes + 1, kDefault);
  }

  Candidate find_best(const Case& row, const std::vector<Candidate>& candidates) {
    std::string times;
    std::optional<Timing> fastest;
    Candidate best = kDefault;
    double to_beat = INFINITY;
    for (const Candidate& candidate : candidates) {
      const Timing timing =
          timer_.measure(backend_for(candidate)->variants(row)[0], row, true, fastest);
      times += fmt::format("  {} {:.2f}{}", describe(candidate), timing.microseconds,
                           timing.wrong > 0U ? " WRONG" : "");
      if (timing.microseconds >= to_beat) continue;
      fastest = timing;
      best = candidate;
      to_beat = timing.microseconds / (candidate == kDefault ? kMinGain : 1);
    }
    if (comm_.rank() == 0) {
      fmt::print("{} {:>11} B: {}\n#   us:{}\n", name(row.kind), row.bytes(), describe(best),
                 times);
      (void)std::fflush(stdout);
    }
    return best;
  }

  const Flags& flags_;
  Communicator& comm_;
  int hosts_;
  std::unique_ptr<Machine> machine_;
  Workspace workspace_{*machine_, Workspace::bytes_for(flags_, comm_.size()), 1, nullptr};
  Timer timer_{flags_, comm_, *machine_};
  std::map<Candidate, std::pair<std::optional<Communicator>, std::unique_ptr<Backend>>> backends_;
  TuningTable table_;
};

}  // namespace

bool tune(const Flags& flags, Communicator& comm) { return Tuner(flags, comm).run(); }

}  // namespace tutti::bench
