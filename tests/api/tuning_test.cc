// Tuning tables.

#include <fstream>
#include <vector>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "collective/tuning_rules.h"
#include "tests/support/checks.h"
#include "tests/support/dispatches.h"

namespace tutti::test {
namespace {

class TableFile {
 public:
  explicit TableFile(const std::string& text) { std::ofstream(path()) << text; }
  std::string path() const { return directory_.path() / "a table.json"; }

 private:
  TemporaryDirectory directory_;
};

// As version 1 was written. Every later release must read it.
const std::string kRule =
    R"({"ranks":3,"hosts":1,"memory":"host","collective":"allreduce","from_bytes":100,"route":"network","algorithm":"ring"})";

std::string table_of(const std::string& rules) {
  return R"({"version": 1, "rules": [)" + rules + "]}";
}

std::string changed(std::string text, const std::string& from, const std::string& to) {
  return text.replace(text.find(from), from.size(), to);
}

TEST(TuningTables, ARuleHoldsFromItsSizeInItsLayoutUnlessASettingOverrulesIt) {
  const TableFile file(
      table_of(changed(changed(kRule, "100", "5000"), "ring", "tree") + "," + kRule));
  const auto chosen = [&](size_t bytes, Config config = {}, int hosts = 1,
                          Call call = {Collective::allreduce}) {
    config.tuning = file.path();
    Plan plan{{.bytes = bytes}};
    TuningRules(read_settings(config), 3, hosts).apply(call, plan);
    return fmt::format("{} {}", name(plan.whole.route), name(plan.algorithm));
  };
  EXPECT_EQ(chosen(99), "auto auto");
  EXPECT_EQ(chosen(100), "network ring");
  EXPECT_EQ(chosen(4999), "network ring");
  EXPECT_EQ(chosen(1 << 30), "network tree");
  EXPECT_EQ(chosen(100, {}, 3), "auto auto");
  EXPECT_EQ(chosen(100, {}, 1, {Collective::reduce}), "auto auto");
  EXPECT_EQ(chosen(100, {}, 1, {.collective = Collective::allreduce, .on_device = true}),
            "auto auto");
  EXPECT_EQ(chosen(100, {.route = "memory", .algorithm = "one-shot"}), "auto one-shot");
  EXPECT_EQ(chosen(100, {.route = "memory"}), "auto auto");
  EXPECT_EQ(chosen(100, {.route = "network"}), "auto ring");
}

TEST(TuningTables, ADamagedTableIsRefusedWithTheCause) {
  const std::string good = table_of(kRule);
  for (const auto& [text, words] : std::vector<std::pair<std::string, std::string>>{
           {"", "not JSON"},
           {good.substr(0, 70), "not JSON"},
           {"[]", "no object"},
           {std::string(100'000, '['), "nested"},
           {fmt::format(R"({{"version":1,"rules":[{}]}})",
                        fmt::join(std::vector<std::string>(1'000'000, "{}"), ",")),
            "rule 1"},
           {std::string(5 * kMiB, ' '), "larger than 4 MiB"},
           {changed(good, ": 1", ": 2"), "version 2"},
           {changed(good, "ring", "rung"),
            R"("algorithm" of rule 1 is "rung"; valid values are auto, ring)"},
           {changed(good, "network", "nccl"), "valid values are auto, network"},
           {changed(good, "100", "-1"), "whole number"},
           {changed(good, R"("hosts":1)", R"("hosts":4)"), "from 1 to 3"},
           {changed(good, R"("hosts":1,)", ""), R"(rule 1 has no "hosts")"},
           {changed(good, R"("hosts":1)", R"("hosts":1,"hosts":2)"), "twice"},
           {changed(good, R"("hosts":1)", R"("hosts":1,"gpus":2)"), "means nothing"},
           {table_of(kRule + "," + kRule), "two rules"}}) {
    const TableFile file(text);
    expect_error(ErrorCode::invalid_argument, {"Config::tuning", "a table.json", words},
                 [&] { read_settings({.tuning = file.path()}); });
  }
  expect_error(ErrorCode::invalid_argument, {"No such file"},
               [] { read_settings({.tuning = "/no/such/table"}); });
  expect_error(ErrorCode::invalid_argument, {"directory"}, [] { read_settings({.tuning = "/"}); });
}

TEST(TuningTables, RanksMustHaveTheSameRulesHoweverTheyAreWritten) {
  const TableFile plain(table_of(kRule));
  const TableFile dressed("\xef\xbb\xbf// Edited.\r\n" + changed(table_of(kRule), ",", " ,\r\n\t"));
  const TableFile other(table_of(changed(kRule, "100", "101")));
  const TemporaryDirectory directory;
  in_processes(3, [&](int rank) {
    const auto connect = [&](const TableFile& last) {
      set_variable("TUTTI_TUNING", (rank == 2 ? last : plain).path());
      return Communicator::connect(rank, 3, directory.url());
    };
    expect_working(connect(dressed));
    EXPECT_EQ(expect_error(ErrorCode::mismatch, {"tuning="}, [&] { connect(other); }).ranks(),
              std::vector{2});
  });
}

using Tuned = LayoutTest;

TEST_P(Tuned, CallsAreRightWhileTheRouteChangesWithTheSize) {
  TestLayout layout = GetParam();
  TuningTable table;
  const RouteKind other = layout.device ? RouteKind::staged : RouteKind::network;
  for (const char* collective : kTunableCollectives) {
    for (size_t step = 0; step < 12; ++step) {
      table.rules.push_back({3, layout.config.transport.empty() ? 1 : 3, layout.device, collective,
                             size_t{8} << step, step % 2 == 0 ? other : RouteKind::automatic,
                             static_cast<Algorithm>(step)});
    }
  }
  const TableFile file(table.to_json());
  layout.config.tuning = file.path();
  layout.config.route.clear();
  run_ranks(layout, 3, [&](Communicator& comm) {
    const auto arena = Arena::make(layout, comm, 4 * kMiB);
    check_random_scenarios(comm, *arena, 1, 100, 40 * kKiB, true);
    check_back_to_back(comm, *arena, 500);
  });

  // The rules from 32 and from 64 bytes.
  const Dispatches dispatches;
  run_ranks(dispatches.tracing(layout), 3, [&](Communicator& comm) {
    const auto arena = Arena::make(layout, comm, kMiB);
    for (const size_t count : {15, 16}) check(comm, *arena, {.count = count, .exact_values = true});
  });
  std::vector<std::string> taken = dispatches.of(0);
  if (layout.device) std::erase(taken, "memory one-shot");  // The arena's barriers.
  ASSERT_GE(taken.size(), 2);
  const auto route_of = [](const std::string& text) { return text.substr(0, text.find(' ')); };
  EXPECT_EQ(route_of(taken.front()), name(other));
  if (layout.device) {
    // The default route, which depends on the links between the GPUs.
    const std::set<std::string> defaults{GetParam().config.route, "pinned"};
    EXPECT_TRUE(defaults.contains(route_of(taken.back()))) << taken.back();
  } else {
    EXPECT_EQ(taken.front(), fmt::format("network {}", name(static_cast<Algorithm>(2))));
    EXPECT_EQ(taken.back(), layout.config.transport.empty()
                                ? "memory one-shot"
                                : fmt::format("network {}", name(static_cast<Algorithm>(3))));
  }
}

INSTANTIATE_TEST_SUITE_P(Host, Tuned, testing::Values(layout("memory"), layout("network_tcp")),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Gpu, Tuned, testing::Values(layout("peer"), layout("shared_gpu")),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tutti::test
