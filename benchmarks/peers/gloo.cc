// Gloo, over its TCP transport. For allreduce, each of its algorithms is a variant.

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/alltoall.h>
#include <gloo/barrier.h>
#include <gloo/broadcast.h>
#include <gloo/config.h>
#include <gloo/gather.h>
#include <gloo/math.h>
#include <gloo/reduce.h>
#include <gloo/rendezvous/context.h>
#include <gloo/scatter.h>
#include <gloo/transport/tcp/device.h>

#ifdef BENCH_GLOO_CUDA
#include <gloo/cuda_allreduce_halving_doubling.h>
#include <gloo/cuda_allreduce_ring.h>
#include <gloo/cuda_allreduce_ring_chunked.h>
#include <gloo/cuda_broadcast_one_to_all.h>
#endif

#include <climits>
#include <cstdlib>
#include <map>

#include "benchmarks/case.h"

namespace tutti::bench {
namespace {

// Gloo's bootstrap store, on top of tutti. Every rank sets its own key before it gets the others',
// so `set` can be an allgather and `wait` has nothing to do.
class AllgatherStore final : public gloo::rendezvous::Store {
 public:
  explicit AllgatherStore(Communicator& comm) : comm_(comm) {}

  void set(const std::string& key, const std::vector<char>& value) override {
    const auto keys = gather({key.begin(), key.end()});
    const auto values = gather(value);
    for (size_t i = 0; i < keys.size(); ++i) values_[{keys[i].begin(), keys[i].end()}] = values[i];
  }
  std::vector<char> get(const std::string& key) override { return values_.at(key); }
  void wait(const std::vector<std::string>& /*keys*/) override {}
  void wait(const std::vector<std::string>& /*keys*/,
            const std::chrono::milliseconds& /*timeout*/) override {}

 private:
  std::vector<std::vector<char>> gather(const std::vector<char>& own) {
    std::vector<std::vector<char>> all(comm_.size(), own);
    for (int rank = 0; rank < comm_.size(); ++rank) {
      std::array size{own.size()};
      comm_.broadcast(size, rank);
      all[rank].resize(size[0]);
      comm_.broadcast(all[rank], rank);
    }
    return all;
  }

  Communicator& comm_;
  std::map<std::string, std::vector<char>> values_;
};

// Older versions take the store by reference.
template <class Rendezvous>
void connect(Rendezvous& context, std::shared_ptr<gloo::rendezvous::Store> store,
             std::shared_ptr<gloo::transport::Device> device) {
  if constexpr (requires { context.connectFullMesh(store, device); })
    context.connectFullMesh(store, device);
  else
    context.connectFullMesh(*store, device);
}

class Gloo final : public Backend {
 public:
  explicit Gloo(Communicator& comm) : comm_(comm), context_(make_context()) {}

  std::string version() const override {
    return "Gloo " + std::to_string(GLOO_VERSION_MAJOR) + "." + std::to_string(GLOO_VERSION_MINOR) +
           (kHasCuda ? ", with CUDA" : "");
  }

  std::vector<Variant> variants(const Case& row) override {
    // Other ranks may still be sending to the previous case's algorithm objects.
    comm_.barrier();
    algorithms_.clear();
    if (row.type != DataType::f32 || row.op != Op::sum || row.bytes() > INT_MAX) return {};
    std::vector<float*> buffers;
    for (std::byte* data : row.ins) buffers.push_back(reinterpret_cast<float*>(data));
    const int count = static_cast<int>(row.count);
    if (row.stream.is_set()) {
#ifdef BENCH_GLOO_CUDA
      if (row.kind == Kind::broadcast)
        return {class_variant<gloo::CudaBroadcastOneToAll<float>>("one to all", buffers, count,
                                                                  row.root)};
      if (row.is_allreduce() && row.ranks == 1)
        return {class_variant<gloo::CudaAllreduceRing<float>>("ring", buffers, count)};
      if (row.is_allreduce()) {
        return {
            class_variant<gloo::CudaAllreduceRingChunked<float>>("chunked ring", buffers, count),
            class_variant<gloo::CudaAllreduceHalvingDoubling<float>>("halving-doubling", buffers,
                                                                     count)};
      }
#endif
      return {};
    }
    if (row.kind == Kind::reduce_scatter || row.kind == Kind::sendrecv ||
        (buffers.size() > 1 && !row.is_allreduce()))
      return {};
    std::vector<Variant> all{{"default", [this, row, buffers] { call(row, buffers); }}};
    if (row.is_allreduce() && row.count >= 1024) {
      all.push_back(
          class_variant<gloo::AllreduceRingChunked<float>>("chunked ring", buffers, count));
      all.push_back(
          class_variant<gloo::AllreduceHalvingDoubling<float>>("halving-doubling", buffers, count));
    }
    return all;
  }

 private:
#ifdef BENCH_GLOO_CUDA
  static constexpr bool kHasCuda = true;
#else
  static constexpr bool kHasCuda = false;
#endif

  std::shared_ptr<gloo::Context> make_context() {
    const char* interface = std::getenv("GLOO_SOCKET_IFNAME");  // NOLINT(concurrency-mt-unsafe)
    gloo::transport::tcp::attr attributes;
    attributes.iface = interface != nullptr ? interface : "lo";
    const auto context = std::make_shared<gloo::rendezvous::Context>(comm_.rank(), comm_.size());
    context->setTimeout(std::chrono::minutes(5));
    connect(*context, std::make_shared<AllgatherStore>(comm_),
            gloo::transport::tcp::CreateDevice(attributes));
    return context;
  }

  // A variant that runs one of Gloo's algorithm classes. Each class gets its own connections,
  // because a class sizes their buffers for its own messages, which would make others very slow.
  template <class Algorithm, class... Arguments>
  Variant class_variant(const char* name, const Arguments&... arguments) {
    std::shared_ptr<gloo::Context>& context = class_contexts_[name];
    if (!context) context = make_context();
    gloo::Algorithm* algorithm =
        algorithms_.emplace_back(std::make_unique<Algorithm>(context, arguments...)).get();
    return {name, [algorithm] { algorithm->run(); }};
  }

  void call(const Case& row, const std::vector<float*>& buffers) {
    float* in = buffers[0];
    auto* out = reinterpret_cast<float*>(row.outs[0]);
    const size_t all = row.count * row.ranks;
    void (*const sum)(void*, const void*, const void*, size_t) = gloo::sum<float>;
    if (row.is_allreduce()) {
      gloo::AllreduceOptions options(context_);
      options.setOutputs(buffers, row.count);
      options.setReduceFunction(sum);
      gloo::allreduce(options);
    } else if (row.kind == Kind::broadcast) {
      gloo::BroadcastOptions options(context_);
      options.setOutput(out, row.count);
      options.setRoot(row.root);
      gloo::broadcast(options);
    } else if (row.kind == Kind::reduce) {
      gloo::ReduceOptions options(context_);
      options.setOutput(out, row.count);
      options.setRoot(row.root);
      options.setReduceFunction(sum);
      gloo::reduce(options);
    } else if (row.kind == Kind::allgather) {
      gloo::AllgatherOptions options(context_);
      options.setOutput(out, all);
      gloo::allgather(options);
    } else if (row.is_alltoall()) {
      gloo::AlltoallOptions options(context_);
      options.setInput(in, all);
      options.setOutput(out, all);
      gloo::alltoall(options);
    } else if (row.kind == Kind::gather) {
      gloo::GatherOptions options(context_);
      options.setInput(in, row.count);
      if (row.rank == row.root) options.setOutput(out, all);
      options.setRoot(row.root);
      gloo::gather(options);
    } else if (row.kind == Kind::scatter) {
      gloo::ScatterOptions options(context_);
      std::vector<float*> parts(row.ranks);
      for (int rank = 0; rank < row.ranks; ++rank) parts[rank] = in + rank * row.count;
      if (row.rank == row.root) options.setInputs(parts, row.count);
      options.setOutput(out, row.count);
      options.setRoot(row.root);
      gloo::scatter(options);
    } else {
      gloo::BarrierOptions options(context_);
      gloo::barrier(options);
    }
  }

  Communicator& comm_;
  std::shared_ptr<gloo::Context> context_;
  std::map<std::string, std::shared_ptr<gloo::Context>> class_contexts_;
  std::vector<std::unique_ptr<gloo::Algorithm>> algorithms_;
};

}  // namespace

std::unique_ptr<Backend> make_gloo(const Context& context) {
  return std::make_unique<Gloo>(context.comm);
}

}  // namespace tutti::bench
