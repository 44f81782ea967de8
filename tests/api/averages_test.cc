// An average of finite values is finite, and one of tiny values is not lost.

#include "core/types.h"
#include "tests/support/checks.h"

namespace tutti::test {
namespace {

using Averages = LayoutTest;

TEST_P(Averages, NeitherOverflowNorVanish) {
  for (const int ranks : {2, GetParam().device ? 5 : 8}) {
    run_ranks(GetParam(), ranks, [&](Communicator& comm) {
      for (const Memory memory : {Memory::ordinary, Memory::allocated}) {
        const auto arena = Arena::make(GetParam(), comm, 8 * kMiB, memory);
        check_extreme_averages(comm, *arena, 37);
        check_extreme_averages(comm, *arena, GetParam().device ? 150'001 : 9001);
        check_extreme_averages(comm, *arena, 101, 3);
        if (ranks == 2) check_extreme_averages(comm, *arena, 101, 35);
      }
    });
  }
}

IN_EVERY_LAYOUT(Averages);

TEST(Host, AveragesStayFiniteInEveryAlgorithm) {
  for (const char* algorithm :
       {"ring", "recursive-doubling", "halving-doubling", "bcube", "tree", "direct", "one-shot"}) {
    SCOPED_TRACE(algorithm);
    const TestLayout forced{"forced", false, false, {.route = "network", .algorithm = algorithm}};
    run_ranks(
        forced, 11,
        [&](Communicator& comm) {
          check_extreme_averages(comm, *Arena::make(forced, comm, kMiB), 601);
        },
        shrink_chunks);
  }
}

}  // namespace
}  // namespace tutti::test
