#pragma once

#include <algorithm>
#include <array>
#include <optional>
#include <string>
#include <vector>

#include <tutti/tutti.h>

namespace tutti::bench {

enum class Kind {
  allreduce,
  broadcast,
  reduce,
  allgather,
  reduce_scatter,
  alltoall,
  alltoallv,
  gather,
  scatter,
  sendrecv,
  allreduce_batch,
  barrier,
  allreduce_rms_norm,
  alltoallv_dynamic
};
inline constexpr std::array kKindNames{
    "allreduce",          "broadcast",        "reduce",  "allgather", "reduce_scatter",  "alltoall",
    "alltoallv",          "gather",           "scatter", "sendrecv",  "allreduce_batch", "barrier",
    "allreduce_rms_norm", "alltoallv_dynamic"};
inline const char* name(Kind kind) { return kKindNames.at(static_cast<size_t>(kind)); }

struct Flags {
  std::vector<Kind> kinds;
  std::vector<size_t> sizes;
  std::vector<DataType> types;
  std::vector<Op> ops;
  int iterations = 0;  // Calls per batch. 0: enough to fill about 10 ms.
  int warmups = 2;
  int batches = 5;
  int root = 0;
  bool check = true;
  bool in_place_only = false;
  bool out_of_place_only = false;
  bool cuda = false;
  bool registered = false;
  bool rewrite = false;
  bool misaligned = false;
  bool graph = false;
  bool kernel_between = false;
  bool beside_matmul = false;
  bool one_by_one = false;
  Compression compression = Compression::none;
  size_t row_length = 4096;
  bool skewed = false;
  int buffers = 1;
  int threads = 0;  // --ranks. 0: a launcher starts the ranks as processes.
  int max_blocks = 0;
  std::vector<std::string> peers;  // --compare: the backends to time beside tutti.
  std::string json;
  std::string tune;
  bool describe = false;
  bool start_up = false;
  bool stages = false;
  bool failures = false;
  bool simulate = false;
  double latency = 10;     // --simulate: one way, in microseconds.
  double bandwidth = 100;  // --simulate: each host's link, in Gbit/s.

  bool has(Kind kind) const { return std::count(kinds.begin(), kinds.end(), kind) > 0; }
};

// After --help or a bad flag, returns nullopt and sets `status` to the exit status.
std::optional<Flags> parse_flags(int argc, char** argv, int& status);

}  // namespace tutti::bench
