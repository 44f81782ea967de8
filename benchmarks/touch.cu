#include <tutti/cuda/check.h>

namespace tutti::bench {
namespace {
__global__ void increment(int* word) { ++*word; }
}  // namespace

// --kernel-between: a minimal kernel that imitates a program's own work between calls.
void touch(int* word, cudaStream_t stream) {
  increment<<<1, 1, 0, stream>>>(word);
  TUTTI_CHECK_LAUNCH(stream);
}

}  // namespace tutti::bench
