// --describe: lists this build's peer libraries and this machine's GPUs, for scripts/compare.

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "benchmarks/modes.h"

#ifdef BENCH_CUDA
#include <tutti/cuda.h>
#endif

namespace tutti::bench {

void describe() {
  nlohmann::json all{{"peers", nlohmann::json::array()}, {"gpus", nlohmann::json::array()}};
#ifdef BENCH_MPI
  all["peers"].push_back("mpi");
#endif
#ifdef BENCH_ONECCL
  all["peers"].push_back("oneccl");
#endif
#ifdef BENCH_GLOO
  all["peers"].push_back("gloo");
#endif
#ifdef BENCH_NCCL
  all["peers"].push_back("nccl");
  all["peers"].push_back("nccl-registered");
#endif
#ifdef BENCH_CUDA
  for (int device = 0; device < cuda::device_count(); ++device) {
    cudaDeviceProp properties{};
    TUTTI_CHECK(cudaGetDeviceProperties(&properties, device));
    all["gpus"].push_back(properties.name);
  }
#endif
  fmt::print("{}\n", all.dump());
}

}  // namespace tutti::bench
