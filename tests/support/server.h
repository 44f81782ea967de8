#pragma once

#include "transport/topology/topology.h"

namespace tutti::test {

// A made-up machine: two sockets, each with two PCI switches. Switch s holds NIC "eth<s>", which
// has RDMA as "mlx5_<s>", and GPUs 2s and 2s + 1.
Topology eight_gpu_server();

}  // namespace tutti::test
