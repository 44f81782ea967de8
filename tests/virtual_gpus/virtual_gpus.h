#pragma once

// Shows the one GPU, real or emulated, as a machine with several. The layer lies between CUDA and
// both the library and the tests. Kernels and copies really run, and a test fails on whatever
// separate GPUs would refuse or get wrong.
//
// VIRTUAL_GPUS names a machine for all tests. CUDA_VISIBLE_DEVICES hides its GPUs as usual.

#include <set>
#include <string>

struct CUstream_st;

namespace tutti::test {

struct VirtualMachine {
  std::string name;
  int gpus;  // A quarter of them under each of four PCIe switches, on two sockets.
  bool has_nvlink;
  bool has_peer_access;
};

// "nvlink", "pcie" or "workstation". A process may choose one before its first use of CUDA.
void use_virtual_machine(const std::string& name);
// Null if the GPUs are as CUDA shows them.
const VirtualMachine* virtual_machine();

// These take and give device numbers as this process sees them.
std::set<int> devices_with_context();
int device_of_virtual_stream(CUstream_st* stream);
// -1 for host memory, and for memory of a hidden GPU.
int owner_of_virtual_memory(const void* address);

// From now on, CUDA finds no code for any kernel, or says that a kernel on `device` has faulted.
void hide_kernel_code();
void fault_virtual_gpu(int device);

// Without NVSwitch, a GPU can enable access to only so many peers.
void limit_virtual_peers(int most);

// Fails the test if a GPU has a context that holds neither a stream nor memory.
void expect_no_stray_context();

}  // namespace tutti::test
