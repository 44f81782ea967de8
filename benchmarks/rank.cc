#include "benchmarks/rank.h"

#include <algorithm>

#include <fmt/format.h>

#include "benchmarks/plain_calls.h"
#include "benchmarks/report.h"
#include "core/types.h"

namespace tutti::bench {
namespace {

// Makes no call, so that --beside-matmul can time the matrix product alone.
class NoOp final : public Backend {
  std::vector<Variant> variants(const Case& /*row*/) override {
    return {{"", [] {}}};
  }
};

std::unique_ptr<Backend> make_library(const std::string& name, const Context& context) {
#ifdef BENCH_MPI
  if (name == "mpi") return make_mpi(context);
#endif
#ifdef BENCH_ONECCL
  if (name == "oneccl") return make_oneccl(context);
#endif
#ifdef BENCH_GLOO
  if (name == "gloo") return make_gloo(context);
#endif
#ifdef BENCH_NCCL
  if (name.starts_with("nccl")) return make_nccl(context, name == "nccl-registered");
#endif
  if (name == "plain") return make_tutti(context);
  throw std::runtime_error("--compare " + name + ": this build does not have it");
}

std::unique_ptr<Backend> make_peer(const std::string& name, const Context& context,
                                   Machine& machine) {
  if (name == "ordinary") return make_tutti(context);
  if (name == "alone") return std::make_unique<NoOp>();
  if (name == "copy") return machine.make_copy_bound();
  return with_plain_calls(make_library(name, context), machine, context.flags);
}

bool can_run(const Case& row, Op first_op) {
  const bool is_compressed = row.compression != Compression::none;
  if ((row.is_norm() || is_compressed) && !is_model_float(row.type)) return false;
  if (!row.reduces()) return row.op == first_op;
  // A compressed average could not be checked to the bit.
  return row.is_norm() || is_compressed ? row.op == Op::sum : makes_sense(row.type, row.op);
}

class Rank {
 public:
  Rank(const Flags& flags, Communicator& comm)
      : flags_(flags), comm_(comm), machine_(Machine::make(flags, comm)) {
    const size_t bytes = Workspace::bytes_for(flags, comm.size());
    ordinary_.emplace(*machine_, bytes, flags.buffers, nullptr);
    if (flags.registered) registered_.emplace(*machine_, bytes, flags.buffers, &comm);
    if (flags.graph) comm.prepare({machine_->location().index()});
    if (flags.has(Kind::alltoallv_dynamic))
      counts_ = machine_->allocate(2 * sizeof(int64_t) * comm.size(), 0);
    const Context context{flags, comm, machine_->ranks_on_gpu()};
    tutti_ = make_tutti(context);
    std::vector<std::string> versions;
    for (const std::string& name : flags.peers) {
      Backend& peer = *peers_.emplace_back(make_peer(name, context, *machine_));
      versions.push_back(peer.version());
      std::optional<Workspace>& own = peer_workspaces_.emplace_back();
      if (std::byte* in = peer.allocate(bytes)) own.emplace(in, peer.allocate(bytes));
    }
    if (comm.rank() == 0) report_.emplace(flags, comm.size(), machine_->describe(), versions);
  }

  bool run() {
    bool has_run = false;
    for (const Kind kind : flags_.kinds) {
      if (report_) report_->begin(kind);
      for (const DataType type : flags_.types) {
        for (const Op op : flags_.ops) {
          Case row{kind, type, op, flags_.root, comm_.rank(), comm_.size(), 0};
          if (row.takes_compression()) row.compression = flags_.compression;
          if (row.is_norm()) row.row_length = flags_.row_length;
          row.skewed = flags_.skewed && row.has_counts();
          row.counts = counts_;
          if (!can_run(row, flags_.ops[0])) continue;
          run_sizes(row);
          has_run = true;
        }
      }
      if (report_) report_->end();
    }
    if (!has_run && report_) {
      fmt::print(stderr,
                 "tutti-bench: nothing was timed: the norm and compression need a sum of f16, "
                 "bf16 or f32, and floats have no bitwise operations\n");
    }
    if (report_) report_->write_json();
    comm_.barrier();
    return timer_.all_correct();
  }

 private:
  void run_sizes(Case row) {
    row.stream = machine_->stream();
    row.misaligned = flags_.misaligned;
    const bool only_in = row.is_only_in_place() || flags_.buffers > 1;
    const bool only_out = row.is_only_out_of_place() || (flags_.out_of_place_only && !only_in);
    const Workspace& ours = registered_ ? *registered_ : ordinary_.value();
    for (const size_t bytes : flags_.sizes) {
      row.resize(bytes);
      if (row.kind == Kind::alltoallv_dynamic) write_counts(row);
      Row result{row};
      const bool times_out = only_out || (!only_in && !flags_.in_place_only);
      std::vector<Contender> contenders;
      if (times_out) contenders.push_back({tutti_.get(), ours.bind(row, false), flags_.check});
      if (!only_out) contenders.push_back({tutti_.get(), ours.bind(row, true), flags_.check});
      for (size_t i = 0; i < peers_.size(); ++i) {
        const Workspace& theirs = peer_workspaces_[i] ? *peer_workspaces_[i] : ordinary_.value();
        contenders.push_back(
            {peers_[i].get(), theirs.bind(row, !only_out),
             flags_.check && flags_.peers[i] != "copy" && flags_.peers[i] != "alone"});
      }
      const std::vector<std::optional<Timing>> timings = timer_.measure(contenders);
      auto next = timings.begin();
      if (times_out) result.out_of_place = *next++;
      if (!only_out) result.in_place = *next++;
      result.peers.assign(next, timings.end());
      if (report_) report_->add(std::move(result));
      if (row.kind == Kind::barrier) return;
    }
  }

  void write_counts(const Case& row) {
    machine_->write(counts_, row.in_counts().bytes(), [&](std::byte* data) {
      for (int target = 0; target < row.ranks; ++target)
        reinterpret_cast<int64_t*>(data)[target] = static_cast<int64_t>(row.count_for(target));
    });
  }

  const Flags& flags_;
  Communicator& comm_;
  std::unique_ptr<Machine> machine_;
  Timer timer_{flags_, comm_, *machine_};
  std::optional<Workspace> ordinary_;
  std::optional<Workspace> registered_;
  std::byte* counts_ = nullptr;
  std::unique_ptr<Backend> tutti_;
  std::vector<std::unique_ptr<Backend>> peers_;
  std::vector<std::optional<Workspace>> peer_workspaces_;  // Of those that register memory.
  std::optional<Report> report_;
};

}  // namespace

bool run_rank(const Flags& flags, Communicator& comm) { return Rank(flags, comm).run(); }

}  // namespace tutti::bench
