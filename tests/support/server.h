#pragma once

#include "transport/topology/topology.h"

namespace tutti::test {

// The hwloc export of a server with two sockets, each with two PCIe switches. Switch s holds a
// quarter of the GPUs, and NIC "eth<s>", which has RDMA as "mlx5_<s>".
std::string describe_server(int gpus);
std::string server_gpu_bus_id(int gpu, int gpus);
// With `nvlink_pairs`, its export has a matrix in which NVLink joins GPUs 0 and 7, 1 and 6, and so
// on.
Topology eight_gpu_server(bool nvlink_pairs = false);

}  // namespace tutti::test
