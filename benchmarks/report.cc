#include "benchmarks/report.h"

#include <cmath>
#include <cstdio>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

namespace tutti::bench {
namespace {

constexpr int kJsonVersion = 1;

bool is_library(const std::string& peer) {
  return peer == "mpi" || peer == "oneccl" || peer == "gloo" || peer.starts_with("nccl");
}

double algorithm_bandwidth(const Case& row, const Timing& timing) {
  return static_cast<double>(row.bytes()) / timing.microseconds / 1e3;
}

// nccl-tests' busbw: the algorithm bandwidth, scaled to what the busiest link must carry.
double bus_bandwidth(const Case& row, const Timing& timing) {
  const double others = (row.ranks - 1.0) / row.ranks;
  return algorithm_bandwidth(row, timing) * (row.is_allreduce()                     ? 2 * others
                                             : row.in_parts() * row.out_parts() > 1 ? others
                                                                                    : 1);
}

std::string columns(const Case& row, const std::optional<Timing>& timing) {
  if (!timing) return fmt::format("{:>11} {:>7} {:>7} {:>6}", "-", "-", "-", "-");
  return fmt::format("{:>11.2f} {:>7.2f} {:>7.2f} {:>6}", timing->microseconds,
                     algorithm_bandwidth(row, *timing), bus_bandwidth(row, *timing),
                     timing->wrong ? std::to_string(*timing->wrong) : "N/A");
}

nlohmann::json to_json(const Case& row, const std::optional<Timing>& timing) {
  if (!timing) return nullptr;
  return {{"time_us", timing->microseconds},
          {"least_us", timing->least},
          {"most_us", timing->most},
          {"algbw_gb_s", algorithm_bandwidth(row, *timing)},
          {"busbw_gb_s", bus_bandwidth(row, *timing)},
          {"wrong", timing->wrong ? nlohmann::json(*timing->wrong) : nlohmann::json()},
          {"variant", timing->variant}};
}

void require_written(const std::ostream& file, const std::string& path) {
  if (!file)
    throw std::system_error(errno, std::generic_category(), "--json: cannot write " + path);
}

}  // namespace

Report::Report(const Flags& flags, int ranks, std::string machine,
               std::vector<std::string> versions)
    : flags_(flags), ranks_(ranks), machine_(std::move(machine)), versions_(std::move(versions)) {
  if (!flags.json.empty()) require_written(std::ofstream(flags.json, std::ios::app), flags.json);
  fmt::print("# {} rank(s) as {}; {}; {} memory\n", ranks,
             flags.threads > 0 ? "threads" : "processes", machine_,
             flags.registered ? "registered" : "ordinary");
  if (flags.compression != Compression::none)
    fmt::print("# tutti compresses to {} on slow links\n", name(flags.compression));
  for (const std::string& version : versions_) {
    if (!version.empty()) fmt::print("# {}\n", version);
  }
}

void Report::begin(Kind kind) {
  first_ = rows_.size();
  const std::string timing =
      fmt::format("{:>11} {:>7} {:>7} {:>6}", "time", "algbw", "busbw", "#wrong");
  const std::string units = fmt::format("{:>11} {:>7} {:>7} {:>6}", "(us)", "(GB/s)", "(GB/s)", "");
  std::string peers;
  std::string peer_units;
  bool has_baseline = false;
  for (const std::string& peer : flags_.peers) {
    has_baseline |= is_baseline(peer);
    peers += fmt::format(" {:>11}", peer);
    peer_units += fmt::format(" {:>11}", "(us)");
  }
  fmt::print("#\n# {:<43} {:^34} {:^34}\n", name(kind), "out-of-place", "in-place");
  fmt::print("#{:>11} {:>11} {:>7} {:>7} {:>4} {} {}{}{}\n", "size", "count", "type", "redop",
             "root", timing, timing, peers, has_baseline ? "  speedup" : "");
  fmt::print("#{:>11} {:>11} {:>20} {} {}{}\n", "(B)", "(elements)", "", units, units, peer_units);
}

// Other libraries count, or where there is none, tutti's own plain calls.
bool Report::is_baseline(const std::string& peer) const {
  return is_library(peer) ||
         (peer == "plain" && std::none_of(flags_.peers.begin(), flags_.peers.end(), is_library));
}

// The fastest baseline's time divided by tutti's.
std::optional<double> Report::speedup(const Row& row) const {
  std::optional<double> best;
  for (size_t i = 0; i < row.peers.size(); ++i) {
    const auto& peer = row.peers[i];
    if (peer && is_baseline(flags_.peers[i]))
      best = std::min(best.value_or(INFINITY), peer->microseconds / row.ours().microseconds);
  }
  return best;
}

void Report::add(Row row) {
  const Case& what = row.what;
  fmt::print("{:>12} {:>11} {:>7} {:>7} {:>4} {} {}", what.bytes(), what.count, name(what.type),
             what.reduces() ? name(what.op) : "none", what.has_root() ? what.root : -1,
             columns(what, row.out_of_place), columns(what, row.in_place));
  for (const auto& peer : row.peers)
    fmt::print(" {:>11}", !peer ? "-"
                          : peer->wrong.value_or(0) > 0
                              ? "WRONG"
                              : fmt::format("{:.2f}", peer->microseconds));
  const auto ratio = speedup(row);
  fmt::print("{}\n", ratio ? fmt::format(" {:>7.2f}x", *ratio) : "");
  if (flags_.one_by_one) {
    fmt::print(
        "#{:<44} {:>11} {:>22} {:>11.2f} {:>22}", " 99th percentile",
        row.out_of_place && row.in_place ? fmt::format("{:.2f}", row.out_of_place->most) : "", "",
        row.ours().most, "");
    for (const auto& peer : row.peers)
      fmt::print(" {:>11}", peer ? fmt::format("{:.2f}", peer->most) : "-");
    fmt::print("\n");
  }
  (void)std::fflush(stdout);
  rows_.push_back(std::move(row));
}

void Report::end() {
  double logs = 0;
  int count = 0;
  for (size_t i = first_; i < rows_.size(); ++i) {
    if (const auto ratio = speedup(rows_[i])) {
      logs += std::log(*ratio);
      ++count;
    }
  }
  if (count > 0)
    fmt::print("# Speedup over the fastest peer, geometric mean: {:.2f}x\n",
               std::exp(logs / count));
}

void Report::write_json() const {
  if (flags_.json.empty()) return;
  nlohmann::json all{{"version", kJsonVersion},
                     {"ranks", ranks_},
                     {"threads", flags_.threads > 0},
                     {"machine", machine_},
                     {"memory", flags_.cuda ? "cuda" : "host"},
                     {"registered", flags_.registered},
                     {"graph", flags_.graph},
                     {"misaligned", flags_.misaligned},
                     {"one_by_one", flags_.one_by_one},
                     {"compression", name(flags_.compression)},
                     {"buffers", flags_.buffers},
                     {"libraries", versions_},
                     {"rows", nlohmann::json::array()}};
  for (const Row& row : rows_) {
    const Case& what = row.what;
    nlohmann::json entry{{"collective", name(what.kind)},
                         {"bytes", what.bytes()},
                         {"count", what.count},
                         {"type", name(what.type)},
                         {"op", what.reduces() ? name(what.op) : "none"},
                         {"root", what.has_root() ? what.root : -1},
                         {"out_of_place", to_json(what, row.out_of_place)},
                         {"in_place", to_json(what, row.in_place)},
                         {"peers", nlohmann::json::object()}};
    for (size_t i = 0; i < row.peers.size(); ++i)
      entry["peers"][flags_.peers[i]] = to_json(what, row.peers[i]);
    all["rows"].push_back(entry);
  }
  std::ofstream file(flags_.json);
  require_written(
      file << all.dump(1, ' ', false, nlohmann::json::error_handler_t::replace) << std::endl,
      flags_.json);
}

}  // namespace tutti::bench
