// The launch path that all calls share, and what a process group offers besides calls.

#include "backend.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

namespace tutti::pytorch {
namespace {

// This module is built without CUDA, so it looks the function up in the driver. The caller has a
// CUDA tensor, so the driver is already loaded.
bool is_capturing(c10::Stream stream) {
  static const auto query = reinterpret_cast<int (*)(void*, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamIsCapturing"));
  int status = 0;
  return query(stream.native_handle(), &status) == 0 && status != 0;
}

void check_device(c10::Device device) {
  // Without CUDA, the library takes any pointer for host memory. "cuda:tutti" gets this far.
  if (TUTTI_WITH_CUDA == 0 && !device.is_cpu()) {
    throw Error(ErrorCode::unsupported,
                "tutti-torch was built without CUDA, so it takes only CPU tensors. Set CUDA_HOME "
                "to the CUDA Toolkit, and install it again.");
  }
  if (!device.is_cpu() && !device.is_cuda())
    throw Error(ErrorCode::unsupported,
                c10::str("a tensor is on ", device, ", not on cpu or cuda"));
}

// Uses up one sequence number, through a broadcast with an invalid root. A call that this binding
// rejects must do so, or this rank's next call would pair with the other ranks' current one.
void skip_call(CommHandle& handle, Order order) {
  try {
    handle.comm(order)->broadcast({static_cast<float*>(nullptr), 0}, -1);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next call reports a failure.
  }
}

}  // namespace

Request::Ptr Backend::make_request(Request::Description description) {
  check_device(description.device);
  if (description.timeout == c10d::kUnsetTimeout)
    description.timeout = options_->timeout + milliseconds(*extra_ms_);
  description.is_timed = is_timed_;
  return c10::make_intrusive<Request>(handle(), rank_, std::move(description));
}

void Backend::on_started(const Request::Ptr& request) {
  std::unique_lock lock(mutex_);
  const int64_t claimed = std::exchange(unclaimed_extra_ms_, 0);
  if (const auto batch = batches_.find(std::this_thread::get_id()); batch != batches_.end())
    batch->second.started.push_back(request);
  lock.unlock();
  if (claimed != 0) {
    request->getFutureResult()->addCallback(
        [extra = extra_ms_, claimed](c10::ivalue::Future&) { *extra -= claimed; });
  }
  if (!onCompletionHook_) return;
  request->getFutureResult()->addCallback(
      [request, hook = onCompletionHook_](c10::ivalue::Future& result) {
        if (result.constValue().toInt() != static_cast<int>(c10d::WorkResult::SUCCESS)) return;
        hook(std::make_shared<c10d::WorkInfo>(
            request->retrieveOpType(), request->getSequencenumber(), request->start_time(),
            std::chrono::steady_clock::now(),
            std::chrono::duration<float, std::milli>(request->getDuration())));
      });
}

tutti::Work Backend::last_on_device() const {
  const std::lock_guard lock(mutex_);
  return connection_.last_on_device;
}

// Returns one of the group's side streams on `device`, ordered after the current stream.
// Asynchronous calls run there, so that they overlap the caller's work.
c10::Stream Backend::fork_stream(c10::Device device, int key) {
  const c10::impl::VirtualGuardImpl runtime(device.type());
  const std::pair index(device.index(), key);
  std::unique_lock lock(mutex_);
  auto found = streams_.find(index);
  if (found == streams_.end())
    found = streams_.emplace(index, runtime.getStreamFromGlobalPool(device, true)).first;
  const c10::Stream own = found->second;
  lock.unlock();
  c10::Event ready(device.type());
  ready.record(current_stream(device));
  ready.block(own);
  return own;
}

void Backend::launch_on_device(const Request::Ptr& request, bool async, const DeviceRoute& route,
                               const Body& body) {
  const c10::Device device = request->device();
  const c10::Stream stream = async ? fork_stream(device, route.stream) : current_stream(device);
  const c10::StreamGuard guard(stream);
  body(*request);
  std::unique_lock lock(mutex_);
  const bool is_first = std::any_of(route.peers.begin(), route.peers.end(), [&](int peer) {
    return !connection_.device_peers.contains({route.order, peer});
  });
  lock.unlock();
  request->start_on_device(stream, route.order, is_first || route.always_blocks);
  const tutti::Work last = request->last();
  // A program that chooses a side stream, as FSDP2 does, will have other streams wait for an event.
  if (!async && route.order == Order::device && stream.native_handle() != nullptr)
    last.block_thread();
  const bool is_done = last.test();
  if (is_done && is_capturing(stream)) request->handle().watch_replays();
  lock.lock();
  for (const int peer : route.peers) connection_.device_peers.emplace(route.order, peer);
  if (!is_done && route.order == Order::device) connection_.last_on_device = last;
}

Backend::WorkPtr Backend::launch_collective(Request::Description description,
                                            const DeviceRoute& route, const Body& body) {
  const std::shared_ptr<CommHandle> group = handle();
  const bool on_host = description.device.is_cpu();
  const bool async = description.async;
  description.sequence = ++sequence_;
  try {
    const Request::Ptr request = make_request(std::move(description));
    if (!on_host) {
      launch_on_device(request, async, route, [&](Request& same) {
        try {
          body(same);
        } catch (...) {
          skip_call(*group, Order::device);
          throw;
        }
      });
      on_started(request);
      return request;
    }
    try {
      group->comm(Order::host)->check();
    } catch (const Error&) {
      group->wait_for_queue();  // The earlier calls let go of their tensors.
      throw;
    }
    try {
      body(*request);
    } catch (...) {
      group->submit([group] { skip_call(*group, Order::host); }, [](const auto&) {});
      throw;
    }
    on_started(request);
    request->start_collective();
    return request;
  } catch (const Error& error) {
    group->report(error);
  }
}

at::Tensor Backend::allocateTensor(long count, at::TensorOptions options) {
  const c10::Device device = options.device();
  const auto taken = std::make_shared<std::shared_ptr<MemoryPool::Block>>();
  const auto body = [&](Request& request) {
    TORCH_CHECK_VALUE(count >= 0 && count < int64_t{1} << 47, "tutti: cannot allocate ", count,
                      " elements");
    const c10::Stream stream = current_stream(request.device());
    // A graph would go on using a block that its tensor has given back.
    if (device.is_cuda() && is_capturing(stream))
      throw Error(ErrorCode::unsupported, "allocate_tensor cannot be captured in a graph");
    const std::lock_guard lock(mutex_);
    request.add([taken, stream, bytes = count * options.dtype().itemsize(),
                 pool = device.is_cpu() ? connection_.host_pool : connection_.device_pool](
                    Communicator& comm, const tutti::Options& call) {
      *taken = pool->take(comm, bytes, stream, call.timeout);
      return tutti::Work();
    });
  };
  launch_collective({.type = c10d::OpType::UNKNOWN,
                     .title = "tutti:allocate",
                     .device = device.is_cuda() ? current_stream(device).device() : device,
                     .inputs = {},
                     .outputs = {},
                     .async = false},
                    {.peers = {}, .always_blocks = true}, body);
  return MemoryPool::to_tensor(std::move(*taken), count, options);
}

void Backend::setGroupUid(const std::string& name) {
  c10d::Backend::setGroupUid(name);
  options_->group_name = name;
  if (const auto group = find_handle()) group->rename(name);
}

void Backend::eagerConnectSingleDevice(at::Device device) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<CommHandle> group = connection_.handle;
  if (!group || !device.is_cuda() || connection_.prepared == device) return;
  lock.unlock();
  try {
    group->run_interruptibly([&] { group->comm(Order::device)->prepare({device.index()}); });
  } catch (const Error& error) {
    group->report(error);
  }
  lock.lock();
  connection_.prepared = device;
}

c10d::ErrorType Backend::getError() {
  const std::shared_ptr<CommHandle> group = find_handle();
  const std::optional<Error> error = group ? group->find_failure() : std::nullopt;
  if (!error) return c10d::ErrorType::SUCCESS;
  return error->code() == ErrorCode::timeout ? c10d::ErrorType::TIMEOUT
                                             : c10d::ErrorType::COMM_ERROR;
}

void Backend::addEphemeralTimeout(const milliseconds& timeout) {
  const std::lock_guard lock(mutex_);
  *extra_ms_ += timeout.count();
  unclaimed_extra_ms_ += timeout.count();
}

void Backend::registerOnCompletionHook(
    std::function<void(std::shared_ptr<c10d::WorkInfo>)>&& hook) {
  TORCH_CHECK_VALUE(!onCompletionHook_, "tutti: the group already has a completion hook");
  enableCollectivesTiming();
  onCompletionHook_ = std::move(hook);
}

void Backend::waitForPendingWorks() {
  if (const auto group = find_handle()) group->wait_for_collectives();
}

std::pair<Counters, std::vector<int>> Backend::counters() {
  const std::shared_ptr<CommHandle> group = handle();
  try {
    return {group->counters(), group->global_ranks()};
  } catch (const Error& error) {
    group->report(error);
  }
}

void Backend::abort() {
  const std::shared_ptr<CommHandle> group = find_handle();
  if (!group) return;
  group->abort();
  group->wait_for_queue(1s);  // So that the host calls show as failed, unless a callback is stuck.
}

void Backend::shutdown() {
  const std::shared_ptr<CommHandle> group = find_handle();
  if (!group) return;
  group->close(group->is_busy() && is_handling_an_error());
  Connection old;  // Its memory is freed after unlocking.
  old.handle = group;
  const std::lock_guard lock(mutex_);
  std::swap(old, connection_);
}

#ifdef C10D_BACKEND_HAS_HOOKS
// Hooks always run. But if this is true, PyTorch adds one that dumps the flight recorder, which
// holds the error back for tens of seconds. So the user must ask for that.
bool Backend::supportsAbortHooks() const {
  return c10d::getCvarBool({"TORCH_FR_DUMP_ON_TIMEOUT", "TORCH_NCCL_DUMP_ON_TIMEOUT"}, false);
}

// A hook may hold a Python object, so none is copied or destroyed under the lock.
void Backend::registerAbortHook(int64_t id, c10d::AbortHook hook) {
  auto added = std::make_shared<const std::function<void()>>(std::move(hook));
  const std::lock_guard lock(abort_hooks_->mutex);
  abort_hooks_->by_id[id].swap(added);
}

void Backend::unregisterAbortHook(int64_t id) {
  std::unique_lock lock(abort_hooks_->mutex);
  const auto removed = abort_hooks_->by_id.extract(id);
  lock.unlock();
}
#endif

}  // namespace tutti::pytorch
