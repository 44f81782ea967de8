#include "cuda/nccl/comm.h"

#include <algorithm>
#include <bit>

#include <tutti/cuda/allocator.h>

#include "core/threads.h"
#include "cuda/launch_args.h"

namespace tutti::cuda {
namespace {

constexpr milliseconds kNcclWatchInterval = 20ms;
constexpr milliseconds kNcclTimeToFinalize = 5s;
constexpr milliseconds kNcclTimeToStop = 2s;
constexpr milliseconds kNcclTimeToBlame = 700ms;

// NCCL does not tell a rank that another has failed, so the ranks poll together.
void await_on_all_ranks(const SetupContext& setup, const std::function<bool()>& is_done) {
  for (const Countdown countdown(setup.call.timeout);; std::this_thread::sleep_for(2ms)) {
    bool done = false;
    setup.on_all_ranks([&] {
      done = is_done();
      if (!done && countdown.is_over())
        fail(ErrorCode::cuda, "NCCL was not ready within {}", describe(setup.call.timeout));
    });
    if (setup.all_agree(done)) return;
  }
}

// 0 leaves the choice to NCCL. The kernels of threads on one GPU wait for each other, so they must
// fit on it together, which NCCL does not see to. A power of two leaves room for whole clusters.
int max_nccl_blocks(const SetupContext& setup) {
  const GpuPeerInfo& own = setup.peer_infos[setup.host_comm.rank()];
  const int threads = count_same_gpu_threads(setup.peer_infos, own);
  const Settings& settings = setup.host_comm.settings();
  if (threads == 1) return settings.max_blocks;
  return static_cast<int>(
      std::bit_floor(max_blocks_for(setup.device, settings, 1 / static_cast<double>(threads))));
}

}  // namespace

NcclComm::NcclComm(const SetupContext& setup)
    : health_(setup.host_comm.health()), queue_(setup.queue), device_(setup.device) {
  const HostComm& host_comm = setup.host_comm;
  ncclUniqueId id{};
  setup.on_all_ranks([&] {
    if (host_comm.rank() == 0) TUTTI_CHECK_NCCL(nccl().ncclGetUniqueId(&id));
  });
  id = setup.gather_all(id)[0];
  setup.on_all_ranks([&] {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    if (const int blocks = max_nccl_blocks(setup); blocks > 0) config.maxCTAs = blocks;
    ncclComm_t comm = nullptr;
    const ncclResult_t status =
        nccl().ncclCommInitRankConfig(&comm, host_comm.size(), id, host_comm.rank(), &config);
    comm_.reset(comm);
    TUTTI_CHECK_WITH(NcclStatus{status}, "joining NCCL's communicator");
  });
  await_on_all_ranks(setup, [&] { return is_ready(); });
  watchdog_ = start_thread("tutti-nccl", [this] { watch(); });
}

// NCCL connects on first use, and its errors would then come too late for another route.
void NcclComm::run_self_test(const SetupContext& setup) {
  const std::lock_guard lock(mutex_);
  const HostComm& host_comm = setup.host_comm;
  cudaStream_t stream = queue_.own_stream(device_).get();
  uint32_t value = host_comm.rank() + 1;
  std::unique_ptr<uint32_t[], Deleter> on_device;
  try {
    setup.on_all_ranks([&] {
      on_device = allocate_temporary<uint32_t>(1, device_, stream);
      queue_copy(on_device.get(), &value, sizeof value, stream);
      TUTTI_CHECK_NCCL(nccl().ncclAllReduce(on_device.get(), on_device.get(), 1, ncclUint32,
                                            ncclSum, comm_.get(), stream));
    });
    await_on_all_ranks(setup,
                       [&] { return is_ready() && cudaStreamQuery(stream) != cudaErrorNotReady; });
  } catch (...) {
    comm_.reset();  // Before the memory goes, since NCCL's thread may yet launch.
    throw;
  }
  setup.on_all_ranks([&] {
    queue_copy(&value, on_device.get(), sizeof value, stream);
    synchronize(stream);
    if (const uint32_t ranks = host_comm.size(); value != uint64_t{ranks} * (ranks + 1) / 2)
      fail(ErrorCode::cuda, "the self-test's allreduce gave a wrong sum");
  });
}

void NcclComm::close() {
  is_closing_ = true;
  closing_.notify_one();
}

NcclComm::~NcclComm() {
  close();
  watchdog_.join();
}

// Our kernels can end before NCCL's threads have sent their last bytes, which an abort would drop.
void NcclComm::finalize() {
  ncclResult_t state = nccl().ncclCommFinalize(comm_.get());
  for (const Countdown countdown(kNcclTimeToFinalize);
       state == ncclInProgress && !countdown.is_over();) {
    std::this_thread::sleep_for(1ms);
    nccl().ncclCommGetAsyncError(comm_.get(), &state);
  }
}

bool NcclComm::is_ready() const {
  ncclResult_t state = ncclInProgress;
  TUTTI_CHECK_NCCL(nccl().ncclCommGetAsyncError(comm_.get(), &state));
  // NCCL may see a rank's end before the monitor does, but only the monitor can name the rank.
  for (const Countdown countdown(kNcclTimeToBlame);
       state == ncclRemoteError && !countdown.is_over(); std::this_thread::sleep_for(1ms))
    health_->check();
  if (state != ncclSuccess && state != ncclInProgress)
    fail(ErrorCode::cuda, "NCCL has failed: {}", StatusTraits<NcclStatus>::describe({state}));
  return state == ncclSuccess;
}

// A network error shows only in NCCL's asynchronous state, while its kernel waits for ever.
void NcclComm::watch() {
  // NCCL restores the current device after an abort, which would make a context on device 0.
  const DeviceScope scope(device_);
  Health& health = *health_;
  std::unique_lock lock(mutex_);
  while (comm_ && !health.failed() &&
         !closing_.wait_for(lock, kNcclWatchInterval, [&] { return is_closing_.load(); })) {
    try {
      if (comm_) is_ready();
    } catch (const Error& error) {
      health.fail(error);
    }
  }
  if (comm_ && !health.failed()) finalize();
  std::unique_ptr<ncclComm, Abort> ending = std::move(comm_);
  lock.unlock();
  ending.reset();
  is_aborted_ = true;
}

// NCCL's abort first stops its launches, and then waits until no graph holds its calls. The thread
// that would destroy those graphs must not wait for that.
void NcclComm::await_abort() const {
  const bool has_graphs = !queue_.context().graph_token().expired();
  for (const Countdown countdown(kNcclTimeToStop);
       !is_aborted_ && !(has_graphs && countdown.is_over());)
    std::this_thread::sleep_for(1ms);
}

void NcclComm::submit(const Call& call, cudaStream_t stream,
                      const std::function<void(ncclComm_t, cudaStream_t)>& calls) {
  // NCCL launches from a thread of its own, where this handle would mean another stream.
  const DeviceStream given{device_, stream};
  const DeviceStream used{
      device_, stream == cudaStreamPerThread ? queue_.own_stream(device_).get() : stream};
  queue_.order(given, used);
  std::unique_lock lock(mutex_);
  try {
    health_->check();
    nccl_group([&] { calls(comm_.get(), used.stream); });
    for (Waiter waiter(*health_, call); !is_ready();) std::this_thread::sleep_for(waiter.pause(-1));
    if (const auto op = std::exchange(scaled_sum_, std::nullopt))
      TUTTI_CHECK_NCCL(nccl().ncclRedOpDestroy(*op, comm_.get()));
  } catch (...) {
    // NCCL's thread may yet launch, and the call must not count as done before that.
    health_->fail(current_error());
    lock.unlock();
    await_abort();
    queue_.order(used, given);
    throw;
  }
  lock.unlock();
  queue_.order(used, given);
}

ncclRedOp_t NcclComm::make_scaled_sum(DataType type, double factor) {
  return scaled_sum_.emplace(make_premultiplied_sum(type, factor, comm_.get()));
}

}  // namespace tutti::cuda
