// Right results on every route, at every rank count.

#include <sys/mman.h>

#include <thread>

#include "core/settings.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

constexpr size_t kArena = 4 * kMiB;

class Routes : public testing::TestWithParam<std::tuple<TestLayout, int>> {
 protected:
  void SetUp() override { SKIP_WITHOUT(layout_); }

  const TestLayout& layout_ = std::get<0>(GetParam());
  const int ranks_ = std::get<1>(GetParam());
  const bool exact_values_ = !layout_.in_rank_order;
  const bool slow_ = layout_.calls < 1000;
  // Ranks that share a core are slow, so host jobs with more than three ranks and too few cores
  // make fewer calls.
  const bool oversubscribed_ = ranks_ > std::max<int>(3, std::thread::hardware_concurrency());
  const int calls_ = scaled_down(layout_.calls) / (oversubscribed_ && !layout_.device ? 10 : 1);
};

TEST_P(Routes, MatchTheReference) {
  run_ranks(layout_, ranks_, [&](Communicator& comm) {
    auto arena = Arena::make(layout_, comm, kArena);
    check_back_to_back(comm, *arena, calls_);
    if (!slow_) check_edge_values(comm, *arena, kSanitized ? 5003 : 100'003, exact_values_);
    if (!slow_) check_every_reduction(comm, *arena, scaled_down(1031), exact_values_);
    check_random_scenarios(comm, *arena, ranks_, slow_ ? 10 : 60, scaled_down(600 * kKiB),
                           exact_values_);
    if (layout_.device) {
      check(comm, *arena,
            {.count = 400'003, .in_place = true, .scaled = true, .exact_values = exact_values_});
      check_batch(comm, *arena, 40, 60'001);
    }
    if (!slow_) check_replicas(comm, *arena, 3, 5003);
    check_batch(comm, *arena, slow_ ? 10 : 300, 2000);
    for (const Memory memory : {Memory::allocated, Memory::registered}) {
      arena.reset();
      arena = Arena::make(layout_, comm, kArena, memory);
      check_back_to_back(comm, *arena, calls_ / 20);
      check_random_scenarios(comm, *arena, 10 * ranks_ + static_cast<int>(memory), slow_ ? 6 : 30,
                             scaled_down(600 * kKiB), exact_values_);
    }
  });
}

const auto kRankCounts = testing::Values(1, 2, 3, 4, 5, 8);
const auto kName = [](const auto& info) {
  return fmt::format("{}_{}", std::get<0>(info.param).name, std::get<1>(info.param));
};
INSTANTIATE_TEST_SUITE_P(Host, Routes,
                         testing::Combine(testing::ValuesIn(host_layouts()), kRankCounts), kName);
INSTANTIATE_TEST_SUITE_P(Gpu, Routes,
                         testing::Combine(testing::ValuesIn(device_layouts()), kRankCounts), kName);

using Properties = LayoutTest;

// Each draw is a rank count, an algorithm, and whether the bits must match a rank-order reduction.
TEST_P(Properties, HoldWithTinyChunksAndAnyAlgorithm) {
  const TestLayout& base = GetParam();
  const bool networked = !base.in_rank_order;
  std::vector<std::string> algorithms{"auto", "one-shot", "two-shot"};
  if (networked) {
    algorithms.assign(kAlgorithmNames.begin(), kAlgorithmNames.end());
    std::erase(algorithms, "two-shot");
    algorithms.insert(algorithms.end(), {"bcube:3", "auto"});
  }
  if (base.calls < 10'000 && (base.device || base.hosts == TestLayout::Hosts::one) &&
      base.name != "staged")
    algorithms.resize(std::min<size_t>(algorithms.size(), 3));
  if (base.calls < 1000) algorithms.resize(networked ? 2 : 1);
  std::mt19937_64 random(base.name.size());
  for (size_t draw = 0; draw < algorithms.size(); ++draw) {
    TestLayout layout = base;
    layout.config.algorithm = algorithms[draw];
    layout.config.reproducible = draw == 0;
    const bool hierarchical = base.hosts != TestLayout::Hosts::one;
    if (layout.device) layout.config.max_scratch_bytes = (hierarchical ? 8 : 2) * kMiB;
    const int ranks =
        base.hosts == TestLayout::Hosts::namespaces ? 8 - static_cast<int>(draw % 3 / 2)
        : base.calls < 1000
            ? (hierarchical ? 4 : 2)
            : std::array{3, 5, 7, 6, 2, 4}[(draw + base.name.size()) %
                                           (layout.device && layout.processes ? 2 : 6)];
    const uint64_t seed = random();
    SCOPED_TRACE(algorithms[draw]);
    run_ranks(
        layout, ranks,
        [&](Communicator& comm) {
          const bool exact_values = networked && draw != 0;
          const int count = scaled_down(base.calls < 1000 ? 10 : base.calls < 10'000 ? 60 : 200);
          check_random_scenarios(comm, *Arena::make(layout, comm, kArena), seed, count, 40 * kKiB,
                                 exact_values);
          const auto arena = Arena::make(layout, comm, kArena, Memory::allocated);
          check_random_scenarios(comm, *arena, seed + 1, count / 2, 40 * kKiB, exact_values);
          if (draw != 0 || base.calls < 1000) return;
          check_every_reduction(comm, *arena, scaled_down(2053), exact_values);
          check_replicas(comm, *arena, 2, 3001, DataType::bf16);
          check_batch(comm, *arena, 100, 700);
        },
        shrink_chunks);
  }
}

// The reference is the same in every layout, so the bits are too.
TEST_P(Properties, ReproducibleBitsDoNotDependOnTheSize) {
  TestLayout layout = GetParam();
  layout.config.reproducible = true;
  run_ranks(layout, 3, [&](Communicator& comm) {
    const auto arena = Arena::make(layout, comm, 10 * kMiB);
    for (const DataType type : {DataType::f32, DataType::bf16}) {
      for (const size_t count : {7, 1'200'007})
        check(comm, *arena, {.type = type, .op = Op::avg, .count = count, .seed = 1});
    }
  });
}

IN_EVERY_LAYOUT(Properties);

// The host's ring would round at each hop, and miss the reference's bits.
TEST(Staged, AReduceScatterReducesOnTheGpuInRankOrder) {
  SKIP_WITHOUT_GPU();
  for (const int ranks : {2, 3, 5}) {
    TestLayout staged = layout("staged");
    staged.processes = ranks != 3;
    staged.config.algorithm = staged.processes ? "direct" : "auto";
    run_ranks(staged, ranks, [&](Communicator& comm) {
      const auto arena = Arena::make(staged, comm, 32 * kMiB);
      uint64_t seed = 0;
      for (const DataType type : {DataType::f32, DataType::bf16, DataType::i64}) {
        for (const bool plain : {true, false}) {
          check(comm, *arena,
                {.form = Form::reduce_scatter,
                 .type = type,
                 .op = plain ? Op::sum : Op::avg,
                 .count = 17 * kMiB / size_of(type) / ranks + 3,
                 .in_place = plain == (type == DataType::f32),
                 .misaligned = !plain,
                 .scaled = !plain,
                 .seed = ++seed});
        }
      }
    });
  }
}

TEST(Host, CountsBeyondTwoToThe32) {
  static constexpr size_t kCount = (size_t{1} << 32) + 4099;
  run_ranks(layout("memory"), 2, [](Communicator& comm) {
    // One small memory file, mapped again and again. Only the two ends are private memory.
    constexpr size_t kFileBytes = 16 * kMiB;
    const size_t span = round_up(kCount, kFileBytes);
    auto* data = static_cast<uint8_t*>(mmap(nullptr, span, PROT_READ | PROT_WRITE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    const int file = memfd_create("repeated", 0);
    ASSERT_EQ(ftruncate(file, kFileBytes), 0);
    for (size_t at = kFileBytes; at + kFileBytes < span; at += kFileBytes) {
      ASSERT_EQ(
          mmap(data + at, kFileBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0),
          data + at);
    }
    const std::array places{size_t{0}, size_t{4098}, kCount - 4099, kCount - 1};
    for (const size_t i : places) data[i] = static_cast<uint8_t>(i % 61 + comm.rank());
    data[kCount] = 77;
    comm.allreduce({data, kCount});
    for (const size_t i : places) EXPECT_EQ(data[i], 2 * (i % 61) + 1) << i;
    data[kCount - 1] = static_cast<uint8_t>(200 + comm.rank());
    comm.broadcast({data, kCount}, 1);
    EXPECT_EQ(data[kCount - 1], 201);
    EXPECT_EQ(data[kCount], 77);
  });
}

}  // namespace
}  // namespace tutti::test
