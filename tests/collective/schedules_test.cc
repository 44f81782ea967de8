// Checks every algorithm's schedules symbolically, the checker itself, and the cost model's
// choices.

#include <gtest/gtest.h>

#include "collective/schedules/cost_model.h"
#include "tests/collective/checker.h"

namespace tutti::test {
namespace {

using enum Role;

std::vector<Schedule> build_all(const AlgorithmChoice& choice, const CollShape& shape) {
  std::vector<Schedule> schedules(shape.ranks);
  for (int rank = 0; rank < shape.ranks; ++rank)
    build_schedule(schedules[rank], choice, shape, rank);
  return schedules;
}

void check_every_algorithm(const CollShape& shape, size_t pipeline_bytes) {
  const auto ordered = algorithms_for(shape, true);
  for (const Algorithm algorithm : algorithms_for(shape, false)) {
    // One-shot sends the whole vector between all pairs, so a few elements test as much as many.
    CollShape checked = shape;
    if (algorithm == Algorithm::one_shot) checked.bytes = std::min<size_t>(checked.bytes, 3);
    for (const int base :
         algorithm == Algorithm::bcube ? std::vector{3, 4, 5, 7, 16, 70} : std::vector{0}) {
      const bool in_rank_order = std::count(ordered.begin(), ordered.end(), algorithm) > 0;
      ASSERT_EQ(
          find_fault(checked, build_all({algorithm, base, pipeline_bytes}, checked), in_rank_order),
          "")
          << name(algorithm) << ' ' << base << " from " << static_cast<int>(checked.from) << " to "
          << static_cast<int>(checked.to) << ", " << checked.ranks << " ranks, " << checked.bytes
          << " elements";
    }
  }
}

void check_every_collective(int ranks, const std::vector<size_t>& counts) {
  std::vector<size_t> bounds{0};
  for (int rank = 0; rank < ranks; ++rank) bounds.push_back(bounds.back() + (rank * 5 + 1) % 3);
  for (const Role from : {all, root, owner}) {
    for (const Role to : {all, root, owner}) {
      if (from == root && to == root) continue;
      CollShape shape{from, to, 1, ranks, ranks * 2 / 3, 1};
      for (const size_t count : shape.has_parts() ? std::vector<size_t>{1} : counts) {
        shape.bytes = count;
        check_every_algorithm(shape, count / 7 + 1);
      }
      if (shape.has_parts() && from != to && ranks < 100)
        check_every_algorithm({from, to, 1, ranks, ranks / 2, 2, bounds.data()}, 1);
    }
  }
}

TEST(Schedules, AreRightForOneTo65Ranks) {
  for (int ranks = 1; ranks <= 65; ++ranks)
    check_every_collective(ranks, {1, ranks + size_t{0}, 3 * ranks - size_t{1}});
}

TEST(Schedules, AreRightForAThousandRanks) {
  for (const int ranks : {1000, 1024}) check_every_collective(ranks, {2047});
}

// Rebuilds the ring allreduce of 5 ranks, passing each step through `damage`.
std::string fault_after(const std::function<void(int, size_t, Schedule&, Step)>& damage,
                        bool in_rank_order = false) {
  const CollShape shape{all, all, 1, 5, 0, 10};
  const std::vector<Schedule> good = build_all({Algorithm::ring}, shape);
  std::vector<Schedule> damaged(good.size());
  for (int rank = 0; rank < 5; ++rank) {
    for (size_t round = 0; round < good[rank].rounds(); ++round) {
      damaged[rank].round();
      for (const Step& step : good[rank][round]) damage(rank, round, damaged[rank], step);
    }
  }
  return find_fault(shape, damaged, in_rank_order);
}

TEST(Checker, CatchesBrokenSchedules) {
  const auto keep = [](int, size_t, Schedule& schedule, Step step) { schedule.add(step); };
  // Changes the steps of rank 2 in round 1.
  const auto change = [](void (*edit)(Step&)) {
    return fault_after([edit](int rank, size_t round, Schedule& schedule, Step step) {
      if (rank == 2 && round == 1) edit(step);
      schedule.add(step);
    });
  };
  using testing::IsSubstring;
  EXPECT_EQ(fault_after(keep), "");
  EXPECT_PRED_FORMAT2(IsSubstring, "order of additions", fault_after(keep, true));
  EXPECT_PRED_FORMAT2(
      IsSubstring, "deadlock",
      fault_after([](int, size_t, Schedule& schedule, Step step) { schedule.round().add(step); }));
  EXPECT_PRED_FORMAT2(IsSubstring, "deadlock", change([](Step& step) { step.peer = 0; }));
  EXPECT_PRED_FORMAT2(IsSubstring, "different sizes",
                      change([](Step& step) { step.range.size = 1; }));
  EXPECT_PRED_FORMAT2(IsSubstring, "missing or repeated", change([](Step& step) {
                        step.kind = step.kind == Step::Kind::send ? step.kind : Step::Kind::receive;
                      }));
  EXPECT_PRED_FORMAT2(IsSubstring, "already divided",
                      change([](Step& step) { step.is_final = true; }));
  EXPECT_PRED_FORMAT2(IsSubstring, "range in use", change([](Step& step) {
                        step = {step.kind == Step::Kind::send ? step.kind : Step::Kind::receive,
                                false,
                                step.peer,
                                {0, 2},
                                2};
                      }));
}

TEST(CostModel, PicksFewRoundsForSmallCallsAndFewBytesForLarge) {
  const auto pick = [](Role from, int ranks, size_t bytes, const Config& config = {}) {
    const Settings settings = read_settings(config);
    return choose_algorithm({from, all, 4, ranks, 0, bytes}, settings, settings.reproducible)
        .algorithm;
  };
  for (const int ranks : {4, 8, 64}) EXPECT_EQ(pick(all, ranks, 8), Algorithm::recursive_doubling);
  EXPECT_EQ(pick(all, 6, 256 * kMiB), Algorithm::ring);
  EXPECT_NE(pick(all, 1024, kMiB), Algorithm::ring);
  EXPECT_EQ(pick(root, 64, 8), Algorithm::binomial);
  EXPECT_EQ(pick(root, 8, 256 * kMiB), Algorithm::chain);
  EXPECT_EQ(pick(all, 64, 8, {.algorithm = "tree"}), Algorithm::tree);
  EXPECT_EQ(pick(root, 64, 8, {.algorithm = "tree"}), Algorithm::binomial);
  EXPECT_EQ(pick(all, 8, kMiB, {.reproducible = true, .algorithm = "ring"}), Algorithm::direct);
}

}  // namespace
}  // namespace tutti::test
