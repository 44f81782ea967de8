#pragma once

#include <tutti/cuda/check.h>
#include <tutti/options.h>

#include "tests/cuda/kernels.h"

namespace tutti::test {

// Calls that were captured on a stream, ready to be replayed.
class Graph {
 public:
  Graph(cudaStream_t stream, const std::function<void()>& calls) {
    cudaGraphExec_t executable = nullptr;
    TUTTI_CHECK(cudaGraphInstantiate(&executable, capture(stream, calls).get()));
    executable_.reset(executable, cudaGraphExecDestroy);
    // Or else the first launch does that, and may wait for another thread's kernel.
    TUTTI_CHECK(cudaGraphUpload(executable, stream));
    TUTTI_CHECK(cudaStreamSynchronize(stream));
  }
  void launch(StreamView stream) const {
    TUTTI_CHECK(cudaGraphLaunch(executable_.get(), stream.get()));
  }

 private:
  std::shared_ptr<CUgraphExec_st> executable_;
};

}  // namespace tutti::test
