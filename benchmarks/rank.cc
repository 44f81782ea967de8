#include "benchmarks/rank.h"

#include <sys/utsname.h>

#include <algorithm>
#include <chrono>
#include <cstring>

#include "benchmarks/pattern.h"
#include "benchmarks/report.h"
#include "benchmarks/workspace.h"

namespace tutti::bench {
namespace {

constexpr double kBatchMicroseconds = 10'000;

std::unique_ptr<Machine> make_machine(const Flags& flags, Communicator& comm) {
  if (!flags.cuda) return Machine::host();
  utsname system{};
  uname(&system);
  std::array own{std::hash<std::string>()(system.nodename)};
  std::vector<size_t> hosts(comm.size());
  comm.allgather(own, hosts);
  const auto before = [&](int rank) {
    return static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, own[0]));
  };
  return Machine::gpu(before(comm.rank()), before(comm.size()));
}

std::unique_ptr<Contender> make_peer(const std::string& name,
                                     [[maybe_unused]] const Context& context, Machine& machine) {
#ifdef BENCH_MPI
  if (name == "mpi") return make_mpi(context);
#endif
#ifdef BENCH_GLOO
  if (name == "gloo") return make_gloo(context);
#endif
#ifdef BENCH_NCCL
  if (name == "nccl") return make_nccl(context);
#endif
  if (name == "copy") return machine.copy_bound();
  throw std::runtime_error("--compare " + name + ": this build does not have it");
}

bool makes_sense(const Case& row) {
  const bool is_float = row.type >= DataType::f8e4m3 && row.type <= DataType::f64;
  return !(is_float && row.op >= Op::bit_and) &&
         !(row.type == DataType::boolean && row.op == Op::avg);
}

class Rank {
 public:
  Rank(const Flags& flags, Communicator& comm)
      : flags_(flags), comm_(comm), machine_(make_machine(flags, comm)) {
    const size_t bytes = std::max<size_t>(*std::max_element(flags.sizes.begin(), flags.sizes.end()),
                                          8UL * comm.size());
    ordinary_.emplace(*machine_, bytes, flags.buffers, nullptr);
    if (flags.registered) registered_.emplace(*machine_, bytes, flags.buffers, &comm);
    const Context context{flags, comm, machine_->ranks_on_gpu()};
    tutti_ = make_tutti(context);
    std::vector<std::string> versions;
    for (const std::string& name : flags.peers)
      versions.push_back(peers_.emplace_back(make_peer(name, context, *machine_))->version());
    if (comm.rank() == 0) report_.emplace(flags, comm.size(), machine_->describe(), versions);
  }

  bool run() {
    for (const Kind kind : flags_.kinds) {
      if (report_) report_->begin(kind);
      for (const DataType type : flags_.types) {
        for (const Op op : flags_.ops) {
          const Case row{kind, type, op, flags_.root, comm_.rank(), comm_.size(), 0};
          if (row.reduces() ? makes_sense(row) : op == flags_.ops[0]) run_sizes(row);
        }
      }
      if (report_) report_->end();
    }
    if (report_) report_->write_json();
    comm_.barrier();
    return all_right_;
  }

 private:
  void run_sizes(Case row) {
    row.stream = machine_->stream();
    const bool only_in = row.kind == Kind::broadcast || row.kind == Kind::allreduce_batch ||
                         row.kind == Kind::barrier || flags_.buffers > 1;
    // The libraries differ on what "in place" means for these, or have no such form.
    const bool only_out = row.kind >= Kind::reduce_scatter && row.kind <= Kind::sendrecv;
    const Workspace& ours = registered_ ? *registered_ : ordinary_.value();
    for (const size_t bytes : flags_.sizes) {
      row.count =
          row.kind == Kind::barrier
              ? 0
              : std::max<size_t>(
                    bytes / size_of(row.type) / std::max(row.in_parts(), row.out_parts()), 1);
      Row result{row};
      if (only_out || (!only_in && !flags_.in_place_only))
        result.out_of_place = measure(*tutti_, ours.place(row, false), flags_.check);
      if (!only_out) result.in_place = measure(*tutti_, ours.place(row, true), flags_.check);
      for (size_t i = 0; i < peers_.size(); ++i) {
        result.peers.push_back(measure(*peers_[i], ordinary_.value().place(row, !only_out),
                                       flags_.check && flags_.peers[i] != "copy"));
      }
      if (report_) report_->add(std::move(result));
      if (row.kind == Kind::barrier) return;
    }
  }

  std::optional<Timing> measure(Contender& contender, const Case& row, bool check) {
    std::optional<Timing> best;
    for (const Variant& variant : contender.variants(row)) {
      const Pattern pattern(row, ++calls_);
      fill(row, pattern);
      time(variant, row, 1);
      Timing timing{0, check ? std::optional(count_wrong(row, pattern)) : std::nullopt,
                    variant.name};
      all_right_ &= timing.wrong.value_or(0) == 0;

      // A call that takes long is warm after the one above.
      const double once = time(variant, row, 1);
      const auto enough = [&](double each) {
        return static_cast<int>(std::clamp(kBatchMicroseconds / each, 1.0, 20'000.0));
      };
      if (flags_.warmups > 0 && once < kBatchMicroseconds) time(variant, row, flags_.warmups);
      const int calls = flags_.iterations > 0       ? flags_.iterations
                        : once > kBatchMicroseconds ? 1
                                                    : enough(time(variant, row, enough(once * 10)));
      std::vector<double> batches(flags_.batches);
      for (double& batch : batches) batch = time(variant, row, calls);
      std::sort(batches.begin(), batches.end());
      timing.microseconds = batches[batches.size() / 2];
      if (!best || timing.microseconds < best->microseconds || timing.wrong.value_or(0) > 0)
        best = timing;
    }
    return best;
  }

  void fill(const Case& row, const Pattern& pattern) {
    if (!row.in_place)
      machine_->write(row.outs[0], row.out().bytes(),
                      [&](std::byte* data) { std::memset(data, 0x55, row.out().bytes()); });
    for (size_t i = 0; i < row.ins.size(); ++i) {
      machine_->write(row.ins[i], row.in().bytes(),
                      [&](std::byte* data) { pattern.fill(static_cast<int>(i), data); });
    }
    pristine_.resize(flags_.rewrite ? row.ins.size() : 0);
    for (size_t i = 0; i < pristine_.size(); ++i)
      pristine_[i].assign(row.ins[i], row.ins[i] + row.in().bytes());
  }

  size_t count_wrong(const Case& row, const Pattern& pattern) {
    std::array<size_t, 1> wrong{};
    for (size_t i = 0; i < row.outs.size() && row.has_output(); ++i)
      wrong[0] += pattern.count_wrong(machine_->read(row.outs[i], row.out().bytes()));
    comm_.allreduce(wrong);
    return wrong[0];
  }

  // Microseconds per call, on the slowest rank.
  double time(const Variant& variant, const Case& row, int calls) {
    std::array<double, 1> total{};
    const int at_once = flags_.rewrite ? 1 : calls;
    for (int done = 0; done < calls; done += at_once) {
      for (size_t i = 0; i < pristine_.size(); ++i)
        std::copy(pristine_[i].begin(), pristine_[i].end(), row.ins[i]);
      // The first wakes the ranks that slept, so that they leave the second together.
      comm_.barrier();
      comm_.barrier();
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < at_once; ++call) {
        if (flags_.kernel_between) machine_->run_a_kernel();
        variant.run();
      }
      machine_->synchronize();
      total[0] +=
          std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
              .count();
    }
    comm_.allreduce(total, {.op = Op::max});
    return total[0] / calls;
  }

  const Flags& flags_;
  Communicator& comm_;
  std::unique_ptr<Machine> machine_;
  std::optional<Workspace> ordinary_;
  std::optional<Workspace> registered_;
  std::unique_ptr<Contender> tutti_;
  std::vector<std::unique_ptr<Contender>> peers_;
  std::optional<Report> report_;
  std::vector<std::vector<std::byte>> pristine_;
  unsigned calls_ = 0;
  bool all_right_ = true;
};

}  // namespace

bool run_rank(const Flags& flags, Communicator& comm) { return Rank(flags, comm).run(); }

}  // namespace tutti::bench
