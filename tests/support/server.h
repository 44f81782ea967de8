#pragma once

#include "transport/topology/topology.h"

namespace tutti::test {

// The hwloc export of a server with two sockets, each with two PCIe switches. Switch s holds a
// quarter of the GPUs, and NIC "eth<s>", which has RDMA as "mlx5_<s>".
std::string describe_server(int gpus);
std::string server_gpu_bus_id(int gpu, int gpus);
Topology eight_gpu_server();

}  // namespace tutti::test
