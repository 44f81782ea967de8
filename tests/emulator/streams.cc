// Streams, events, graphs and launches. Each stream is a thread, and none waits for the default
// stream. A graph has a branch for each stream of its capture, and a replay runs them side by side.

#include "tests/emulator/streams.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>

#include "tests/emulator/backoff.h"
#include "tests/emulator/blocks.h"

struct CUgraph_st {
  // An operation, or else a wait until the branch `awaited` has run `count` nodes.
  struct Node {
    std::function<void()> operation;
    const CUstream_st* awaited = nullptr;
    size_t count = 0;
  };

  void replay() const {
    std::map<const CUstream_st*, std::atomic<size_t>> done;
    for (const auto& [stream, nodes] : branches) done[stream] = 0;
    const auto run = [&](const CUstream_st* stream) {
      for (const Node& node : branches.at(stream)) {
        if (node.operation) node.operation();
        for (unsigned tries = 0; node.count > 0 && done.at(node.awaited) < node.count; ++tries)
          tutti::emulator::back_off(tries);
        ++done.at(stream);
      }
    };
    if (branches.size() == 1) return run(branches.begin()->first);
    std::vector<std::jthread> threads;
    threads.reserve(branches.size());
    for (const auto& [stream, nodes] : branches) threads.emplace_back(run, stream);
  }

  // Whether every operation comes before the end of the branch `origin`.
  bool is_joined_to(const CUstream_st* origin) const {
    std::map<const CUstream_st*, size_t> joined;  // How many nodes of each branch.
    const std::function<void(const CUstream_st*, size_t)> join = [&](auto* stream, size_t count) {
      while (joined[stream] < count) {
        const Node& node = branches.at(stream)[joined[stream]++];
        join(node.awaited, node.count);
      }
    };
    if (branches.contains(origin)) join(origin, branches.at(origin).size());
    return std::all_of(branches.begin(), branches.end(), [&](const auto& branch) {
      const std::span left = std::span(branch.second).subspan(joined[branch.first]);
      return std::none_of(left.begin(), left.end(),
                          [](const Node& node) { return node.operation != nullptr; });
    });
  }

  unsigned long long id;
  std::map<const CUstream_st*, std::vector<Node>> branches{};
  std::vector<std::shared_ptr<void>> user_objects{};
  // Of event nodes. A launch waits for the first kind, and records the second.
  std::vector<cudaEvent_t> awaited{};
  std::vector<cudaEvent_t> recorded{};
};

struct CUuserObject_st {
  std::shared_ptr<void> object;
};

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
};

struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
  void push(std::function<void()> operation) {
    const std::lock_guard lock(mutex_);
    operations_.push_back(std::move(operation));
    if (queued++ == 0) std::thread([self = shared_from_this()] { self->serve(); }).detach();
    has_work_.notify_one();
  }

  void wait_for(uint64_t count) {
    std::unique_lock lock(mutex_);
    has_advanced_.wait(lock, [&] { return done >= count; });
  }

  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    has_work_.notify_one();
  }

  static inline std::atomic<unsigned long long> last_id{0};
  const unsigned long long id = ++last_id;
  std::atomic<uint64_t> queued{0};
  std::atomic<uint64_t> done{0};
  std::weak_ptr<CUgraph_st> capture;  // Expires when the capture ends.
  std::shared_ptr<CUgraph_st> own_capture;

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      has_work_.wait(lock, [&] { return is_closed_ || !operations_.empty(); });
      if (operations_.empty()) return;
      lock.unlock();
      front()();
      lock.lock();
      operations_.pop_front();
      ++done;
      has_advanced_.notify_all();
    }
  }
  std::function<void()> front() {
    const std::lock_guard lock(mutex_);
    return std::move(operations_.front());
  }

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_advanced_;
  std::deque<std::function<void()>> operations_;
  bool is_closed_ = false;
};

// A place in a stream, or in a capture.
struct CUevent_st {
  std::shared_ptr<CUstream_st> stream;
  uint64_t count = 0;
  std::weak_ptr<CUgraph_st> capture;
  size_t nodes = 0;  // In the stream's branch of that capture.

  bool is_done() const { return !stream || stream->done >= count; }
};

namespace tutti::emulator {
namespace {

struct Streams {
  std::mutex mutex;
  std::map<cudaStream_t, std::shared_ptr<CUstream_st>> open;

  cudaStream_t add() {
    const auto stream = std::make_shared<CUstream_st>();
    const std::lock_guard lock(mutex);
    open[stream.get()] = stream;
    return stream.get();
  }
  auto all() {
    const std::lock_guard lock(mutex);
    return open;
  }
};

Streams& streams() {
  static auto* streams = new Streams;
  return *streams;
}

CUstream_st& resolve(cudaStream_t stream) {
  if (stream == cudaStreamPerThread) {
    use_context();
    static thread_local cudaStream_t own = streams().add();
    return *own;
  }
  if (stream != nullptr && stream != cudaStreamLegacy) return *stream;
  use_context();
  static cudaStream_t legacy = streams().add();
  return *legacy;
}

void launch(const void* kernel, unsigned blocks, unsigned threads, void** arguments,
            cudaStream_t stream) {
  enqueue(stream, [=, body = static_cast<const Kernel*>(kernel)->bind(arguments)] {
    run_grid(blocks, threads, body, stream);
  });
}

void run_memory_operation(const CUstreamBatchMemOpParams& operation) {
  if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_32) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return std::atomic_ref(*reinterpret_cast<uint32_t*>(operation.writeValue.address))
        .store(operation.writeValue.value);
  }
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const std::atomic_ref word(*reinterpret_cast<uint64_t*>(operation.waitValue.address));
  if (operation.operation == CU_STREAM_MEM_OP_WRITE_VALUE_64)
    return word.store(operation.writeValue.value64);
  for (unsigned tries = 0; static_cast<int64_t>(word - operation.waitValue.value64) < 0; ++tries)
    back_off(tries);
}

}  // namespace

void enqueue(cudaStream_t stream, std::function<void()> operation) {
  if (const auto graph = resolve(stream).capture.lock())
    graph->branches[&resolve(stream)].push_back({std::move(operation)});
  else
    resolve(stream).push(std::move(operation));
}

bool is_capturing(cudaStream_t stream) { return !resolve(stream).capture.expired(); }

}  // namespace tutti::emulator

using namespace tutti::emulator;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/,
                                         int /*priority*/) {
  use_context();
  *stream = streams().add();
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  stream->close();
  const std::lock_guard lock(streams().mutex);
  streams().open.erase(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) {
  *id = resolve(stream).id;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return resolve(stream).done >= resolve(stream).queued ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_capturing(stream)) return refuse(cudaErrorStreamCaptureUnsupported);
  resolve(stream).wait_for(resolve(stream).queued);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  use_context();
  for (const auto& [handle, stream] : streams().all()) stream->wait_for(stream->queued);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  use_context();
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CUstream_st& on = resolve(stream);
  const auto graph = on.capture.lock();
  *event = {on.shared_from_this(), on.queued, graph, graph ? graph->branches[&on].size() : 0};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags != cudaEventRecordExternal) return cudaEventRecord(event, stream);
  resolve(stream).capture.lock()->recorded.push_back(event);
  enqueue(stream, [] {});  // It is a node, which must be joined like any other.
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->is_done() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  if (!event->is_done()) event->stream->wait_for(event->count);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (flags == cudaEventWaitExternal) {
    resolve(stream).capture.lock()->awaited.push_back(event);
  } else if (!event->capture.expired()) {
    if (stream == nullptr || stream == cudaStreamLegacy)
      return refuse(cudaErrorStreamCaptureImplicit);
    resolve(stream).capture = event->capture;
    event->capture.lock()->branches[&resolve(stream)].push_back(
        {{}, event->stream.get(), event->nodes});
  } else if (is_capturing(stream)) {
    return refuse(cudaErrorStreamCaptureIsolation);
  } else if (!event->is_done()) {
    enqueue(stream, [place = *event] { place.stream->wait_for(place.count); });
  }
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  resolve(stream).capture = resolve(stream).own_capture =
      std::make_shared<CUgraph_st>(CUgraph_st{++CUstream_st::last_id});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto capture = std::exchange(resolve(stream).own_capture, nullptr);
  *graph = nullptr;
  if (!capture->is_joined_to(&resolve(stream))) return refuse(cudaErrorStreamCaptureUnjoined);
  *graph = new CUgraph_st(*capture);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* /*count*/) {
  const auto capture = resolve(stream).capture.lock();
  if (capture && id != nullptr) *id = capture->id;
  if (graph != nullptr) *graph = capture.get();
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* /*mode*/) {
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* replay, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *replay = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t replay, cudaStream_t stream) {
  for (cudaEvent_t event : replay->graph->awaited) cudaStreamWaitEvent(stream, event, 0);
  enqueue(stream, [graph = replay->graph] { graph->replay(); });
  for (cudaEvent_t event : replay->graph->recorded) cudaEventRecord(event, stream);
  return cudaSuccess;
}

cudaError_t cudaGraphUpload(cudaGraphExec_t /*replay*/, cudaStream_t /*stream*/) {
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t replay) {
  delete replay;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* handle, void* object, cudaHostFn_t destroy,
                                 unsigned /*count*/, unsigned /*flags*/) {
  *handle = new CUuserObject_st{{object, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t handle,
                                      unsigned /*count*/, unsigned /*flags*/) {
  graph->user_objects.push_back(std::move(handle->object));
  delete handle;
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

CUresult cuStreamBatchMemOp(CUstream stream, unsigned count, CUstreamBatchMemOpParams* operations,
                            unsigned /*flags*/) {
  enqueue(stream, [batch = std::vector(operations, operations + count)] {
    std::for_each(batch.begin(), batch.end(), run_memory_operation);
  });
  return CUDA_SUCCESS;
}

cudaError_t cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(function));
  return cudaSuccess;
}

CUresult cuKernelGetParamInfo(CUkernel kernel, size_t index, size_t* /*offset*/, size_t* size) {
  const std::vector<size_t>& sizes = reinterpret_cast<const Kernel*>(kernel)->parameter_sizes;
  if (index >= sizes.size()) return CUDA_ERROR_INVALID_VALUE;
  *size = sizes[index];
  return CUDA_SUCCESS;
}

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  if (block.x > 1024) return refuse(cudaErrorInvalidConfiguration);
  launch(function, grid.x, block.x, arguments, stream);
  return cudaSuccess;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction kernel, void** arguments,
                          void** /*extra*/) {
  launch(kernel, config->gridDimX, config->blockDimX, arguments, config->hStream);
  return CUDA_SUCCESS;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
