#include "benchmarks/workspace.h"

#include <sys/utsname.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

#include <fmt/format.h>

#ifdef BENCH_CUDA
#include <tutti/cuda.h>

#include "benchmarks/matmul.h"
#include "cuda/kernels/norm.h"
#endif

namespace tutti::bench {
namespace {

class Host final : public Machine {
  std::string describe() const override {
    return fmt::format("host memory, {} cores", std::thread::hardware_concurrency());
  }
  Location location() const override { return Location::host(); }
  std::byte* allocate(size_t bytes, int /*buffer*/) override {
    if (!memory_.emplace_back(std::aligned_alloc(4096, (bytes / 4096 + 1) * 4096), std::free))
      throw std::bad_alloc();
    return static_cast<std::byte*>(memory_.back().get());
  }
  void write(std::byte* data, size_t /*bytes*/,
             const std::function<void(std::byte*)>& fill) override {
    fill(data);
  }
  const std::byte* read(const std::byte* data, size_t /*bytes*/) override { return data; }

  std::vector<std::unique_ptr<void, void (*)(void*)>> memory_;
};

}  // namespace

#ifdef BENCH_CUDA

void touch(int* word, cudaStream_t stream);  // touch.cu

namespace {

class CopyBound final : public Backend {
 public:
  CopyBound(int copies, std::byte* target) : copies_(copies), target_(target) {}

  std::vector<Variant> variants(const Case& row) override {
    return {{"", [this, row] {
               for (int i = 0; i < copies_; ++i) {
                 for (const std::byte* in : row.ins)
                   TUTTI_CHECK(cudaMemcpyAsync(target_, in, row.in().bytes(), cudaMemcpyDefault,
                                               row.stream.get()));
               }
             }}};
  }

 private:
  int copies_;
  std::byte* target_;
};

class Gpu final : public Machine {
 public:
  Gpu(int local_rank, int local_ranks, int gpus, bool with_matmul)
      : device_(local_rank % gpus),
        gpus_(gpus),
        first_on_gpu_(local_rank < gpus),
        ranks_on_gpu_((local_ranks - device_ + gpus - 1) / gpus) {
    // Loads the kernels early: a lazy load could deadlock with a collective's kernel.
    touch(word_.data(), stream_.get());
    cuda::load_local_norm_kernel();
    if (with_matmul && first_on_gpu_) matmul_ = make_matmul(device_);
  }

  std::string describe() const override {
    cudaDeviceProp properties{};
    TUTTI_CHECK(cudaGetDeviceProperties(&properties, device_));
    return fmt::format("{}, {} rank(s) on it", properties.name, ranks_on_gpu_);
  }
  Location location() const override { return Location::device(device_); }
  std::byte* allocate(size_t bytes, int buffer) override {
    if (staging_.size() < bytes) staging_.resize(bytes);
    return memory_.emplace_back(bytes, (device_ + buffer) % gpus_).data();
  }
  void write(std::byte* data, size_t bytes, const std::function<void(std::byte*)>& fill) override {
    fill(staging_.data());
    cuda::copy_to_device(data, staging_.data(), bytes, stream_);
    synchronize();
  }
  const std::byte* read(const std::byte* data, size_t bytes) override {
    cuda::copy_to_host(staging_.data(), data, bytes, stream_);
    synchronize();
    return staging_.data();
  }

  void normalize(const NormArgs& args) override { cuda::launch_local_norm(args, stream_.get()); }

  int ranks_on_gpu() const override { return ranks_on_gpu_; }
  StreamView stream() const override { return stream_; }
  void synchronize() override {
    stream_.synchronize();
    if (matmul_) matmul_->synchronize();
  }
  std::function<void()> capture(const std::function<void()>& calls) override {
    cudaGraph_t graph = nullptr;
    TUTTI_CHECK(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal));
    calls();
    TUTTI_CHECK(cudaStreamEndCapture(stream_.get(), &graph));
    const std::shared_ptr<CUgraph_st> owner(graph, cudaGraphDestroy);
    cudaGraphExec_t executable = nullptr;
    TUTTI_CHECK(cudaGraphInstantiate(&executable, graph));
    TUTTI_CHECK(cudaGraphUpload(executable, stream_.get()));
    synchronize();
    return [this, replay = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy)] {
      TUTTI_CHECK(cudaGraphLaunch(replay.get(), stream_.get()));
    };
  }
  void queue_matmul() override {
    if (matmul_) matmul_->queue();
  }
  void queue_small_kernel() override { touch(word_.data(), stream_.get()); }
  // One rank does the copies of all ranks on its GPU, since separate processes would add the
  // cost of time slicing.
  std::unique_ptr<Backend> make_copy_bound() override {
    return std::make_unique<CopyBound>(first_on_gpu_ ? ranks_on_gpu_ : 0,
                                       allocate(staging_.size(), 0));
  }

 private:
  int device_;
  int gpus_;
  bool first_on_gpu_;
  int ranks_on_gpu_;
  cuda::DeviceScope scope_{device_};
  cuda::Stream stream_{device_};
  cuda::DeviceBuffer<int> word_{1, device_};
  std::vector<cuda::DeviceBuffer<std::byte>> memory_;
  std::vector<std::byte> staging_;
  std::unique_ptr<Matmul> matmul_;
};

}  // namespace

#endif

std::unique_ptr<Machine> Machine::make(const Flags& flags, [[maybe_unused]] Communicator& comm) {
  if (!flags.cuda) return std::make_unique<Host>();
#ifdef BENCH_CUDA
  if (cuda::device_count() == 0) throw std::runtime_error("--memory cuda: there is no GPU");
  utsname system{};
  uname(&system);
  std::array own{std::hash<std::string>()(system.nodename)};
  std::vector<size_t> hosts(comm.size());
  comm.allgather(own, hosts);
  const auto local_ranks_below = [&](int rank) {
    return static_cast<int>(std::count(hosts.begin(), hosts.begin() + rank, own[0]));
  };
  return std::make_unique<Gpu>(local_ranks_below(comm.rank()), local_ranks_below(comm.size()),
                               cuda::device_count(), flags.beside_matmul);
#else
  throw std::runtime_error("--memory cuda: this build has no CUDA");
#endif
}

size_t Workspace::bytes_for(const Flags& flags, int ranks) {
  size_t bytes =
      std::max<size_t>(*std::max_element(flags.sizes.begin(), flags.sizes.end()), 8UL * ranks);
  if (flags.skewed) bytes += bytes / 4 * ranks;
  if (flags.misaligned) bytes += 8;
  return flags.has(Kind::allreduce_rms_norm) ? 3 * std::max(bytes, 4 * flags.row_length) : bytes;
}

Workspace::Workspace(Machine& machine, size_t bytes, int buffers, Communicator* comm) {
  for (int buffer = 0; buffer < buffers; ++buffer) {
    for (auto* list : {&ins_, &outs_}) {
      if (comm != nullptr) owners_.push_back(comm->allocate(bytes, machine.location()));
      list->push_back(comm != nullptr ? static_cast<std::byte*>(owners_.back().data())
                                      : machine.allocate(bytes, buffer));
    }
  }
}

Case Workspace::bind(Case row, bool in_place) const {
  row.in_place = in_place;
  row.ins = ins_;
  row.outs = in_place ? ins_ : outs_;
  for (auto* list : {&row.ins, &row.outs}) {
    for (std::byte*& data : *list) data += row.misaligned ? size_of(row.type) : 0;
  }
  const size_t own = row.rank * row.part_bytes();
  if (in_place && row.in_parts() < row.out_parts()) row.ins[0] += own;
  return row;
}

}  // namespace tutti::bench
