#pragma once

// A fixture for jobs on hosts with several NICs.

#include "tests/support/checks.h"
#include "tests/support/network.h"

namespace tutti::test {

class TwoNicsTest : public testing::Test {
 protected:
  // Each of two ranks sends this much in `allreduce_large`, half of it on each of two NICs.
  static constexpr double kLargeBytes = 4 * kMiB;

  void SetUp() override { SKIP_WITHOUT(layout("namespaces")); }

  Communicator connect(int rank, int size, Config config = {}) const {
    config.timeout = 40s;
    return Communicator::connect(rank, size, directory_.url(), config);
  }
  static void allreduce_large(Communicator& comm) {
    check(comm, *Arena::make({}, comm, 12 * kMiB), {.count = kMiB + 3, .exact_values = true});
  }

 private:
  TemporaryDirectory directory_;
};

}  // namespace tutti::test
