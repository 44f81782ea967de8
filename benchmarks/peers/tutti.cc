#include <tutti/cuda/device.h>

#include "benchmarks/case.h"

namespace tutti::bench {
namespace {

class Tutti final : public Backend {
 public:
  explicit Tutti(Communicator& comm) : comm_(comm) {}

  std::vector<Variant> variants(const Case& row) override {
    return {{"", row.ins.size() > 1 ? on_replicas(row) : on_one(row)}};
  }

 private:
  std::function<void()> on_replicas(const Case& row) {
    std::vector<Replica> replicas;
    for (std::byte* data : row.ins)
      replicas.push_back(
          {{data, row.count, row.type}, replicas.empty() ? row.stream : stream_for(data, row)});
    const Options options{.op = row.op, .async = row.stream.is_set()};
    if (row.kind == Kind::broadcast)
      return [=, this, root = row.root] { comm_.broadcast_multi(replicas, root, 0, options); };
    return [=, this] { comm_.allreduce_multi(replicas, options); };
  }

  // A buffer on another GPU gets no stream, so the communicator uses its own stream on that GPU.
  static StreamView stream_for([[maybe_unused]] const std::byte* data, const Case& row) {
#ifdef BENCH_CUDA
    if (cuda::device_of(data) != cuda::device_of(row.ins[0])) return {};
#endif
    return row.stream;
  }

  std::function<void()> on_one(const Case& row) {
    const Options options{.op = row.op, .stream = row.stream, .compression = row.compression};
    const Buffer in = row.in();
    const Buffer out = row.out();
    const int root = row.root;
    switch (row.kind) {
      case Kind::allreduce:
        return [=, this] { comm_.allreduce(in, out, options); };
      case Kind::broadcast:
        return [=, this] { comm_.broadcast(out, root, options); };
      case Kind::reduce:
        return [=, this] { comm_.reduce(in, out, root, options); };
      case Kind::allgather:
        return [=, this] { comm_.allgather(in, out, options); };
      case Kind::reduce_scatter:
        return [=, this] { comm_.reduce_scatter(in, out, options); };
      case Kind::alltoall:
        return [=, this] { comm_.alltoall(in, out, options); };
      case Kind::gather:
        return [=, this] { comm_.gather(in, out, root, options); };
      case Kind::scatter:
        return [=, this] { comm_.scatter(in, out, root, options); };
      case Kind::alltoallv: {
        std::vector<size_t> sent(row.ranks, row.count_for(1));
        sent[0] = row.count_for(0);
        return [=, this, received = std::vector(row.ranks, row.count_for(row.rank))] {
          comm_.alltoallv(in, out, sent, received, options);
        };
      }
      case Kind::alltoallv_dynamic:
        return [=, this] {
          comm_.alltoallv_dynamic(in, out, row.in_counts(), row.out_counts(), options);
        };
      case Kind::allreduce_rms_norm:
        return [=, this] {
          comm_.allreduce_rms_norm(row.summand(), row.residual(), row.weight(), out, Case::kEpsilon,
                                   options);
        };
      case Kind::sendrecv:
        return [=, this, sends = std::vector{Send{in, (row.rank + 1) % row.ranks}},
                receives = std::vector{Receive{out, (row.rank + row.ranks - 1) % row.ranks}}] {
          comm_.exchange(sends, receives, options);
        };
      case Kind::allreduce_batch: {
        std::vector<Buffer> buffers;
        for (const auto& [first, count] : split_batch(row))
          buffers.emplace_back(row.ins[0] + first * size_of(row.type), count, row.type);
        return [=, this] { comm_.allreduce_batch(buffers, options); };
      }
      default:
        return [=, this] { comm_.barrier(options); };
    }
  }

  Communicator& comm_;
};

}  // namespace

std::vector<std::pair<size_t, size_t>> split_batch(const Case& row) {
  std::vector<std::pair<size_t, size_t>> buffers(64);
  for (size_t i = 0; i < buffers.size(); ++i) {
    const size_t first = row.count * i / buffers.size();
    buffers[i] = {first, row.count * (i + 1) / buffers.size() - first};
  }
  return buffers;
}

std::unique_ptr<Backend> make_tutti(const Context& context) {
  return std::make_unique<Tutti>(context.comm);
}

}  // namespace tutti::bench
