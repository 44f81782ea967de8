#include "core/reduce.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <array>
#include <cstring>

#include "core/compression.h"
#include "core/copy.h"
#include "core/rms_norm.h"
#include "core/thresholds.h"

namespace tutti {

// The entry points of core/*_loops.cc, which are compiled once for each instruction set.
void reduce_portable(const ReduceArgs& args);
void reduce_avx2(const ReduceArgs& args);
void reduce_avx512(const ReduceArgs& args);
void compress_portable(const CompressArgs& args);
void compress_avx2(const CompressArgs& args);
void compress_avx512(const CompressArgs& args);
void normalize_portable(const NormArgs& args);
void normalize_avx2(const NormArgs& args);
void normalize_avx512(const NormArgs& args);

std::vector<Reducer> available_reducers() {
  std::vector<Reducer> reducers;
#ifdef __x86_64__
  // Both builds convert f16 with F16C, which a hypervisor can hide. Clang 14's builtin lacks it.
  std::array<unsigned, 4> id{};
  const bool f16c =
      __get_cpuid(1, id.data(), &id[1], &id[2], &id[3]) != 0 && (id[2] & bit_F16C) != 0;
  if (f16c && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    reducers.push_back({"avx512", reduce_avx512, compress_avx512, normalize_avx512});
  }
  if (f16c && __builtin_cpu_supports("avx2"))
    reducers.push_back({"avx2", reduce_avx2, compress_avx2, normalize_avx2});
#endif
  reducers.push_back({"portable", reduce_portable, compress_portable, normalize_portable});
  return reducers;
}

static void run_fastest(const ReduceArgs& args) {
  static const auto run = available_reducers().front().run;
  run(args);
}

void compress(const CompressArgs& args) {
  static const auto run = available_reducers().front().compress;
  run(args);
}

void add_and_normalize(const NormArgs& args) {
  static const auto run = available_reducers().front().normalize;
  run(args);
}

void reduce_into(const Reduction& reduction, std::span<const std::byte* const> sources,
                 std::span<std::byte* const> sinks, size_t count, const float* weights) {
  if (sources.size() == 1 && reduction.divisor == 1) {
    const size_t bytes = count * size_of(reduction.type);
    const size_t chunk = sinks.size() > 1 ? thresholds.replica_fan_out_bytes : bytes;
    for (size_t at = 0; at < bytes; at += chunk) {
      for (std::byte* sink : sinks) {
        if (sink != sources[0]) copy_bytes(sink + at, sources[0] + at, std::min(chunk, bytes - at));
      }
    }
    return;
  }
  run_fastest(
      {reduction, sources.data(), sources.size(), sinks.data(), sinks.size(), count, 1, weights});
}

void reduce_into(const ReduceFunction& function, size_t element,
                 std::span<const std::byte* const> sources, std::span<std::byte* const> sinks,
                 size_t count) {
  // A sink may alias a source that is still to be read, so accumulate in a separate buffer.
  alignas(kCacheLine) std::byte total[8 * kKiB];
  for (size_t at = 0; at < count * element; at += sizeof total) {
    const size_t bytes = std::min(sizeof total, count * element - at);
    copy_bytes(total, sources[0] + at, bytes);
    for (const std::byte* source : sources.subspan(1))
      function(total, source + at, bytes / element);
    for (std::byte* sink : sinks) copy_bytes(sink + at, total, bytes);
  }
}

void scale(DataType type, double factor, const std::byte* from, std::byte* to, size_t count) {
  run_fastest({{type, Op::product}, &from, 1, &to, 1, count, factor});
}

}  // namespace tutti
