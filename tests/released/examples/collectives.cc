// A tour of the other calls, on host memory: mpirun -np 4 example-collectives

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include <tutti/tutti.h>

int main() {
  auto comm = tutti::Communicator::from_environment();
  const int rank = comm.rank();
  const int size = comm.size();

  // Sharded training: each rank gets the average of its shard, and then all get all shards.
  std::vector<float> gradients(4UL * size, static_cast<float>(rank));
  const tutti::Buffer shard{gradients.data() + 4L * rank, 4};
  comm.reduce_scatter(gradients, shard, {.op = tutti::Op::avg});
  const tutti::Work gathering = comm.allgather(shard, gradients, {.async = true});

  // Meanwhile, pass a value round the ring. One exchange cannot deadlock.
  std::vector<int> own{rank};
  std::vector<int> neighbour{-1};
  comm.exchange({{own, (rank + 1) % size}}, {{neighbour, (rank + size - 1) % size}});
  gathering.wait();

  // A reduction of our own, among the ranks of the same parity: the largest magnitude.
  tutti::Communicator half = comm.split(rank % 2);
  std::vector<int> largest{-rank};
  half.allreduce(largest, {.function = [](void* total, const void* next, size_t count) {
                   auto* a = static_cast<int*>(total);
                   std::transform(a, a + count, static_cast<const int*>(next), a,
                                  [](int x, int y) { return std::abs(y) > std::abs(x) ? y : x; });
                 }});

  std::printf("rank %d: average %g, after rank %d, largest %d\n", rank, gradients.back(),
              neighbour[0], largest[0]);
}
