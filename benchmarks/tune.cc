// --tune: each route and algorithm is forced on a communicator of its own, and timed.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>

#include "benchmarks/meter.h"
#include "benchmarks/parties.h"
#include "benchmarks/rank.h"
#include "collective/schedules/algorithms.h"
#include "core/error.h"
#include "core/tuning_table.h"

namespace tutti::bench {
namespace {

// What another choice must gain, lest noise make rules.
constexpr double kMinGain = 1.1;

using Option = std::pair<RouteKind, Algorithm>;
constexpr Option kDefault{RouteKind::automatic, Algorithm::automatic};

std::string describe(Option option) {
  return fmt::format("{}/{}", name(option.first), name(option.second));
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
    if (std::none_of(flags_.kinds.begin(), flags_.kinds.end(), parties_of))
      throw_invalid("--tune: {} has no choices of its own", name(flags_.kinds[0]));
    // Before the long part, so that a bad file is found at once.
    if (comm_.rank() == 0) {
      if (std::filesystem::exists(flags_.tune)) table_ = TuningTable::read(flags_.tune, "--tune");
      std::filesystem::remove(write_draft());
    }
    for (const Kind kind : flags_.kinds) {
      if (parties_of(kind)) tune(kind);
    }
    if (comm_.rank() == 0 && meter_.all_right()) {
      std::filesystem::rename(write_draft(), std::filesystem::weakly_canonical(flags_.tune));
      fmt::print("# Wrote {}; name it in TUTTI_TUNING\n", in_quotes(flags_.tune));
    }
    comm_.barrier();
    return meter_.all_right();
  }

 private:
  std::string write_draft() const {
    std::string path = std::filesystem::weakly_canonical(flags_.tune).string() + ".draft";
    if (!(std::ofstream(path) << table_.to_json() << std::flush))
      fail_errno("write " + in_quotes(flags_.tune));
    return path;
  }

  std::vector<Option> options_for(Kind kind) const {
    using enum RouteKind;
    CollShape shape = parties_of(kind).value();
    shape.ranks = comm_.size();
    std::vector<Option> options{kDefault};
    if (hosts_ == 1 && !shape.has_parts())
      options.insert(options.end(),
                     {{automatic, Algorithm::one_shot}, {automatic, Algorithm::two_shot}});
    if (hosts_ > 1 || !flags_.cuda) {
      for (const Algorithm algorithm : algorithms_for(shape, false))
        options.emplace_back(hosts_ > 1 ? automatic : network, algorithm);
    }
    if (flags_.cuda)
      options.insert(options.end(), {{staged, Algorithm::automatic}, {nccl, Algorithm::automatic}});
    return options;
  }

  // Null, on all ranks, if they cannot have it.
  Contender* contender_for(Option option) {
    const auto [found, is_new] = entrants_.try_emplace(option);
    auto& [comm, contender] = found->second;
    if (!is_new) return contender.get();
    const auto allgather = [&](const void* own, void* all, size_t bytes, milliseconds /*timeout*/) {
      comm_.allgather({own, bytes, DataType::u8}, {all, bytes * comm_.size(), DataType::u8});
      return true;
    };
    std::array works{true};
    try {
      comm = detail::connect_through(comm_.rank(), comm_.size(), allgather,
                                     {.route = name(option.first),
                                      .algorithm = name(option.second),
                                      .max_blocks = flags_.max_blocks});
      if (flags_.cuda) comm->prepare({machine_->location().index()});
    } catch (const Error& error) {
      if (option == kDefault) throw;
      if (comm_.rank() == 0) fmt::print("# Without {}: {}\n", describe(option), message_of(error));
      works[0] = false;
    }
    comm_.allreduce(works, {.op = Op::min});
    if (works[0]) contender = make_tutti({flags_, *comm, machine_->ranks_on_gpu()});
    return contender.get();
  }

  void tune(Kind kind) {
    Case row{kind, flags_.types[0], flags_.ops[0], flags_.root, comm_.rank(), comm_.size(), 0};
    row.stream = machine_->stream();
    Rule rule{comm_.size(), hosts_, flags_.cuda, name(kind)};
    std::erase_if(table_.rules, [&](const Rule& old) { return old.subject() == rule.subject(); });
    std::vector<Option> options = options_for(kind);
    std::erase_if(options, [&](Option option) { return contender_for(option) == nullptr; });

    std::vector<size_t> sizes = flags_.sizes;
    std::sort(sizes.begin(), sizes.end());
    // What wins at one size may be ruinous far from it, so rules reach a factor of 2 beyond the
    // sizes.
    std::optional<Option> previous;
    size_t previous_bytes = 0;
    const auto add = [&](size_t from_bytes, Option option) {
      rule.from_bytes = from_bytes;
      std::tie(rule.route, rule.algorithm) = option;
      if (std::exchange(previous, option) != option) table_.rules.push_back(rule);
    };
    for (const size_t size : sizes) {
      row.resize(size);
      const size_t bytes = row.part_bytes();
      if (bytes == previous_bytes) continue;
      const double halfway =
          std::sqrt(static_cast<double>(previous_bytes) * static_cast<double>(bytes));
      add(previous ? static_cast<size_t>(std::ceil(halfway)) : bytes / 2,
          find_best(workspace_.place(row, !row.is_only_out_of_place()), options));
      previous_bytes = bytes;
    }
    add(2 * previous_bytes + 1, kDefault);
  }

  Option find_best(const Case& row, const std::vector<Option>& options) {
    std::string times;
    std::optional<Timing> fastest;
    Option best = kDefault;
    double to_beat = INFINITY;
    for (const Option& option : options) {
      const Timing timing =
          meter_.measure(contender_for(option)->variants(row)[0], row, true, fastest);
      times += fmt::format("  {} {:.2f}{}", describe(option), timing.microseconds,
                           timing.wrong > 0U ? " WRONG" : "");
      if (timing.microseconds >= to_beat) continue;
      fastest = timing;
      best = option;
      to_beat = timing.microseconds / (option == kDefault ? kMinGain : 1);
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
  Meter meter_{flags_, comm_, *machine_};
  std::map<Option, std::pair<std::optional<Communicator>, std::unique_ptr<Contender>>> entrants_;
  TuningTable table_;
};

}  // namespace

bool tune(const Flags& flags, Communicator& comm) { return Tuner(flags, comm).run(); }

}  // namespace tutti::bench
