// tutti from C, through NCCL's interface. One thread drives two ranks, on host memory.

#include <nccl.h>
#include <stdio.h>

int main(void) {
  ncclComm_t ranks[2];
  const int devices[2] = {0, 0};
  float values[2] = {1, 2};
  if (ncclCommInitAll(ranks, 2, devices) != ncclSuccess) return 1;

  ncclGroupStart();
  for (int r = 0; r < 2; ++r)
    ncclAllReduce(&values[r], &values[r], 1, ncclFloat, ncclSum, ranks[r], NULL);
  if (ncclGroupEnd() != ncclSuccess) return 1;

  printf("both have %g and %g\n", values[0], values[1]);
  for (int r = 0; r < 2; ++r) ncclCommDestroy(ranks[r]);
}
