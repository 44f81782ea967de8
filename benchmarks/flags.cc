#include "benchmarks/flags.h"

#include <map>

#include <CLI/CLI.hpp>

namespace tutti::bench {
namespace {

// Maps the words of a flag to enum values: each name to its value, and "all" to every value.
template <class Enum>
struct Names {
  template <class Name>
  Names(int count, Name name) {
    for (int i = 0; i < count; ++i) {
      values[name(static_cast<Enum>(i))] = {static_cast<Enum>(i)};
      values["all"].push_back(static_cast<Enum>(i));
    }
  }

  void add_to(CLI::App& app, const std::string& flag, std::vector<Enum>& chosen,
              const std::string& help) const {
    const auto choose = [this, &chosen](const std::vector<std::string>& words) {
      chosen.clear();
      for (const std::string& word : words)
        chosen.insert(chosen.end(), values.at(word).begin(), values.at(word).end());
    };
    app.add_option_function<std::vector<std::string>>(flag, choose, help)
        ->delimiter(',')
        ->allow_extra_args(false)
        ->transform(CLI::IsMember(values, CLI::ignore_case, CLI::ignore_underscore));
  }

  std::map<std::string, std::vector<Enum>> values;
};

}  // namespace

std::optional<Flags> parse_flags(int argc, char** argv, int& status) {
  const Names<Kind> kinds(kKindNames.size(), [](Kind kind) { return name(kind); });
  Names<DataType> types(static_cast<int>(DataType::boolean) + 1,
                        [](DataType type) { return name(type); });
  Names<Op> ops(static_cast<int>(Op::bit_xor) + 1, [](Op op) { return name(op); });
  // As nccl-tests spells them.
  for (const auto& [theirs, ours] : std::map<std::string, std::string>{{"int8", "i8"},
                                                                       {"uint8", "u8"},
                                                                       {"int32", "i32"},
                                                                       {"uint32", "u32"},
                                                                       {"int64", "i64"},
                                                                       {"uint64", "u64"},
                                                                       {"half", "f16"},
                                                                       {"bfloat16", "bf16"},
                                                                       {"float", "f32"},
                                                                       {"double", "f64"}}) {
    types.values[theirs] = types.values[ours];
  }
  ops.values["prod"] = ops.values["product"];

  Flags flags;
  flags.types = {DataType::f32};
  flags.ops = {Op::sum};
  size_t min_bytes = 8;
  size_t max_bytes = 64 << 20;
  size_t factor = 2;
  std::string memory = "host";
  std::string compression;
  const auto size = CLI::AsSizeValue(false);
  const auto positive = CLI::Range(1, 1 << 30);

  CLI::App app(
      "Times tutti's collectives, checks their results, and compares them with other "
      "libraries.\nRun it under mpirun, or alone with --ranks.",
      "tutti-bench");
  kinds.add_to(app, "collective", flags.kinds, "One, or several with commas");
  app.add_option("-b,--minbytes", min_bytes, "First size, as in 8, 64K or 1G")
      ->transform(size)
      ->capture_default_str();
  app.add_option("-e,--maxbytes", max_bytes, "Last size")->transform(size)->capture_default_str();
  app.add_option("-f,--stepfactor", factor, "Factor between sizes")
      ->check(CLI::Range(2, 1 << 30))
      ->capture_default_str();
  app.add_option("--sizes", flags.sizes, "These sizes instead, with commas")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(size);
  app.add_option("-n,--iters", flags.iterations, "Calls in a batch (default: about 10 ms of them)")
      ->check(positive);
  app.add_option("-w,--warmup_iters", flags.warmups, "Calls before the timing")
      ->check(CLI::NonNegativeNumber)
      ->capture_default_str();
  app.add_option("--batches", flags.batches, "Batches; the median counts")
      ->check(CLI::Range(1, 1000))
      ->capture_default_str();
  types.add_to(app, "-d,--datatype", flags.types, "Element type (default f32)");
  ops.add_to(app, "-o,--op", flags.ops, "Reduction (default sum)");
  app.add_option("-r,--root", flags.root, "Root rank")->check(CLI::NonNegativeNumber);
  app.add_option("-c,--check", flags.check, "1 checks the results, 0 does not")
      ->capture_default_str();
  app.add_flag("--in-place-only", flags.in_place_only,
               "Skip the out-of-place timing where there is an in-place form");
  app.add_flag("--out-of-place-only", flags.out_of_place_only,
               "Skip the in-place timing where there is another form. The peers follow suit")
      ->excludes("--in-place-only");
  app.add_option("--memory", memory, "Where the buffers are")
      ->transform(CLI::IsMember({"host", "cuda"}, CLI::ignore_case))
      ->capture_default_str();
  app.add_flag("--registered", flags.registered,
               "Take tutti's buffers from Communicator::allocate");
  app.add_flag("--rewrite", flags.rewrite,
               "Host: rewrite the input before each call, outside the timing");
  app.add_flag("--misaligned", flags.misaligned,
               "Start every buffer one element past its allocation");
  app.add_flag("--graph", flags.graph,
               "CUDA: replay the calls of tutti and its peers from graphs of up to 200");
  app.add_flag("--kernel-between", flags.kernel_between,
               "CUDA: run a small kernel before each call");
  app.add_flag("--beside-matmul", flags.beside_matmul,
               "CUDA: time each call together with a matrix product on another stream, and the "
               "product alone");
  app.add_flag("--one-by-one", flags.one_by_one,
               "Time 1000 or -n single calls, for their median and 99th percentile");
  app.add_option("--compression", compression,
                 "For the calls that take it. Other ops than sum are left out")
      ->transform(CLI::IsMember({"bf16", "int8"}, CLI::ignore_case));
  app.add_option("--row-length", flags.row_length, "allreduce_rms_norm: elements in a row")
      ->check(positive)
      ->capture_default_str();
  app.add_flag("--skewed", flags.skewed,
               "alltoallv and alltoallv_dynamic: rank 0 gets a quarter of each other rank's share");
  app.add_option("--buffers", flags.buffers, "Allreduce and broadcast: buffers per rank")
      ->check(CLI::Range(1, 1024));
  app.add_option("--ranks", flags.threads,
                 "Without mpirun: run this many ranks as threads, or simulate them")
      ->check(CLI::Range(1, 16384));
  app.add_option("--max-blocks", flags.max_blocks, "CUDA: the most blocks for tutti and for NCCL")
      ->check(positive);
  app.add_option("--compare", flags.peers,
                 "Peers, with commas. \"copy\" is one plain copy of each buffer on the GPU, and "
                 "\"ordinary\" is tutti without --registered. \"nccl-registered\" is NCCL with "
                 "symmetric windows, and \"plain\" is tutti without compression, the fused norm or "
                 "dynamic counts")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->transform(CLI::IsMember(
          {"mpi", "oneccl", "gloo", "nccl", "nccl-registered", "copy", "ordinary", "plain"},
          CLI::ignore_case));
  app.add_option("--json", flags.json, "Also write the results to this file");
  app.add_option(
         "--tune", flags.tune,
         "Instead, time every route and algorithm, and add the best to this table for TUTTI_TUNING")
      ->check([](const std::string& path) { return path.empty() ? "give a file" : ""; })
      ->excludes("--compare", "--json", "--buffers", "--registered", "--beside-matmul",
                 "--compression");
  app.add_flag("--describe", flags.describe, "Instead, list the peers and the GPUs, as JSON")
      ->excludes("collective");
  app.add_flag("--start-up", flags.start_up, "Instead, report what connecting takes")
      ->excludes("--tune", "collective", "--ranks", "--compare", "--json");
  app.add_flag("--stages", flags.stages,
               "Instead, time a host allreduce over several hosts, and each of its stages alone")
      ->excludes("--tune", "collective", "--ranks", "--compare", "--json", "--start-up",
                 "--buffers");
  app.add_flag("--failures", flags.failures,
               "Instead, time errors and recovery, with --ranks as processes")
      ->needs("--ranks")
      ->excludes("--tune", "collective", "--start-up", "--compare", "--json", "--buffers");
  app.add_flag("--simulate", flags.simulate,
               "Instead, time the schedules on a described network, a rank on each host")
      ->needs("--ranks")
      ->excludes("--tune", "--compare", "--memory", "--buffers", "--failures");
  app.add_option("--latency", flags.latency, "Its latency, one way, in microseconds")
      ->check(CLI::Range(0.0, 1e7))
      ->needs("--simulate")
      ->capture_default_str();
  app.add_option("--bandwidth", flags.bandwidth, "Each host's link, each way, in Gbit/s")
      ->check(CLI::Range(1e-3, 1e6))
      ->needs("--simulate")
      ->capture_default_str();

  try {
    app.parse(argc, argv);
    if (flags.kinds.empty() && !flags.tune.empty()) flags.kinds = {Kind::allreduce};
    if (flags.kinds.empty() && !flags.start_up && !flags.stages && !flags.failures &&
        !flags.describe)
      throw CLI::RequiredError("collective");
    if (flags.failures && flags.threads < 3)
      throw CLI::ValidationError("--failures", "needs 3 ranks or more");
    if (flags.threads > 1024 && !flags.simulate)
      throw CLI::ValidationError("--ranks", "the most is 1024, or 16384 with --simulate");
    flags.cuda = memory == "cuda";
    if (!compression.empty())
      flags.compression = compression == "int8" ? Compression::int8 : Compression::bf16;
    if (app.count("-e") == 0) max_bytes = std::max(max_bytes, min_bytes);
    if (min_bytes == 0 || min_bytes > max_bytes)
      throw CLI::ValidationError("-b", "must be from 1 to -e");
    for (size_t bytes = min_bytes; app.count("--sizes") == 0; bytes *= factor) {
      flags.sizes.push_back(bytes);
      if (bytes > max_bytes / factor) break;
    }
    if (*std::max_element(flags.sizes.begin(), flags.sizes.end()) > size_t{1} << 40)
      throw CLI::ValidationError("sizes", "the most is 1T");
    if (flags.rewrite && flags.cuda) throw CLI::ValidationError("--rewrite", "needs --memory host");
    if (flags.kernel_between && !flags.cuda)
      throw CLI::ValidationError("--kernel-between", "needs --memory cuda");
    if (flags.graph && (!flags.cuda || flags.beside_matmul))
      throw CLI::ValidationError("--graph", "needs --memory cuda, and no --beside-matmul");
    if (flags.beside_matmul && !flags.cuda)
      throw CLI::ValidationError("--beside-matmul", "needs --memory cuda");
    if (flags.beside_matmul) flags.peers.emplace_back("alone");
    if (flags.buffers > 1 && !flags.start_up &&
        *std::max_element(flags.kinds.begin(), flags.kinds.end()) > Kind::broadcast) {
      throw CLI::ValidationError("--buffers", "needs allreduce or broadcast");
    }
    if (flags.buffers > 1 && !compression.empty())
      throw CLI::ValidationError("--compression", "needs one buffer for each rank");
    for (const std::string& peer : flags.peers) {
      if (flags.skewed && (peer == "mpi" || peer == "gloo"))
        throw CLI::ValidationError("--compare " + peer, "has no --skewed counts");
      if ((peer == "mpi" || peer == "oneccl") && flags.threads > 0)
        throw CLI::ValidationError("--compare " + peer, "needs mpirun, not --ranks");
      if (peer == "oneccl" && flags.cuda)
        throw CLI::ValidationError("--compare oneccl", "needs --memory host");
      if (flags.graph && (peer == "mpi" || peer == "gloo"))
        throw CLI::ValidationError("--compare " + peer, "cannot be captured for --graph");
      if ((peer.starts_with("nccl") || peer == "copy") && !flags.cuda)
        throw CLI::ValidationError("--compare " + peer, "needs --memory cuda");
    }
  } catch (const CLI::ParseError& error) {
    status = app.exit(error) == 0 ? 0 : 2;
    return std::nullopt;
  }
  return flags;
}

}  // namespace tutti::bench
