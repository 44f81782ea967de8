#pragma once

// Lets a test assert which route, algorithm and kernel ran its calls.

#include <set>
#include <string>
#include <vector>

#include "tests/support/ranks.h"

namespace tutti::test {

// A trace file, and the dispatch events in it. Read them after `run_ranks` has returned.
class Dispatches {
 public:
  TestLayout tracing(TestLayout layout) const;

  // One rank's, in order. Each is its route, algorithm and kernel, as in "peer one-shot ll".
  std::vector<std::string> of(int rank) const;
  std::set<std::string> kernels(int rank) const;
  unsigned max_blocks(int rank) const;

 private:
  std::string path() const { return directory_.path() / "trace.json"; }

  TemporaryDirectory directory_;
};

}  // namespace tutti::test
