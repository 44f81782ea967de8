// Creating, splitting and destroying a process group, and the launch path that all calls share.

#include "backend.h"

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

namespace tutti::pytorch {
namespace {

// This module is built without CUDA, so it looks the function up in the driver. The caller has a
// CUDA tensor, so the driver is already loaded.
bool is_capturing(StreamView stream) {
  static const auto query = reinterpret_cast<int (*)(CUstream_st*, int*)>(
      dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), "cuStreamIsCapturing"));
  int status = 0;
  return query(stream.get(), &status) == 0 && status != 0;
}

}  // namespace

Backend::Backend(Communicator comm, std::chrono::milliseconds timeout,
                 std::vector<int> global_ranks)
    : c10d::Backend(comm.rank(), comm.size()),
      handle_(CommHandle::make(std::move(comm), std::move(global_ranks))),
      timeout_(timeout) {
  init();
}

Backend::~Backend() {
  try {
    handle_->close();
  } catch (const std::exception&) {
    handle_->close();  // Ctrl-C aborted the pending calls, so this close does not block.
  }
}

c10::intrusive_ptr<Backend::Options> Backend::getBackendOptions() {
  return c10::make_intrusive<Options>("tutti", timeout_);
}

c10::intrusive_ptr<c10d::Backend> Backend::split(const c10::intrusive_ptr<c10d::Store>& /*store*/,
                                                 const std::vector<int>& ranks,
                                                 const c10::intrusive_ptr<Options>& opts) try {
  if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end()) return nullptr;
  c10::intrusive_ptr<c10d::Backend> child;
  handle_->run_interruptibly([&] {
    child = c10::make_intrusive<Backend>(handle_->comm()->subgroup(ranks), opts->timeout,
                                         handle_->global_ranks());
  });
  return child;
} catch (const Error& error) {
  handle_->report(error);
}

void Backend::eagerConnectSingleDevice(at::Device device) try {
  if (device.is_cuda())
    handle_->run_interruptibly([&] { handle_->comm()->prepare({device.index()}); });
} catch (const Error& error) {
  handle_->report(error);
}

c10d::ErrorType Backend::getError() try {
  handle_->comm()->check();
  return c10d::ErrorType::SUCCESS;
} catch (const Error& error) {
  return error.code() == ErrorCode::timeout ? c10d::ErrorType::TIMEOUT
                                            : c10d::ErrorType::COMM_ERROR;
}

// Returns the group's side stream on `device`, ordered after the current stream. Asynchronous calls
// run there, so that they overlap the caller's work.
c10::Stream Backend::fork_stream(c10::Device device) {
  const c10::impl::VirtualGuardImpl runtime(device.type());
  std::unique_lock lock(mutex_);
  auto found = streams_.find(device.index());
  if (found == streams_.end())
    found = streams_.emplace(device.index(), runtime.getStreamFromGlobalPool(device, true)).first;
  const c10::Stream own = found->second;
  lock.unlock();
  c10::Event ready(device.type());
  ready.record(current_stream(device));
  ready.block(own);
  return own;
}

Backend::WorkPtr Backend::launch(Launch launch, const std::function<void(Context&)>& body) try {
  // Without CUDA, the library takes any pointer for host memory. "cuda:tutti" gets this far.
  if (TUTTI_WITH_CUDA == 0 && !launch.device.is_cpu()) {
    throw_backend_error(
        "tutti-torch was built without CUDA, so it takes only CPU tensors. Set CUDA_HOME to the "
        "CUDA Toolkit, and install it again.");
  }
  const auto comm = handle_->comm();
  const auto request = c10::make_intrusive<Request>(handle_, rank_, launch.type, launch.title,
                                                    launch.device, std::move(launch.outputs));
  Context context{*comm, *request, request->operands(), {}};
  context.options.timeout =
      launch.timeout == c10d::kUnsetTimeout ? timeout_.load() : launch.timeout;
  const auto queue = [&] {
    try {
      body(context);
    } catch (...) {
      request->abandon();
      throw;
    }
  };
  if (launch.device.is_cpu()) {
    context.options.async = true;
    queue();
    request->start_on_host(!launch.async);
    return request;
  }
  const c10::Stream stream =
      launch.async ? fork_stream(launch.device) : current_stream(launch.device);
  const c10::StreamGuard guard(stream);
  context.options.stream = static_cast<CUstream_st*>(stream.native_handle());
  queue();
  request->start_on_device(stream, launch.async);
  const std::lock_guard lock(mutex_);
  if (const tutti::Work last = request->last(); !last.test())
    last_on_device_ = last;
  else if (is_capturing(context.options.stream))
    handle_->watch_replays();
  return request;
} catch (const Error& error) {
  handle_->report(error);
}

void Backend::with_first_connect(const Context& context, const std::vector<int>& peers,
                                 const std::function<void()>& call) {
  bool is_first = false;
  if (context.options.stream.is_set()) {
    const std::lock_guard lock(mutex_);
    for (const int peer : peers) is_first |= !connected_.contains(peer);
  }
  if (!is_first) return call();
  const c10::Stream stream = current_stream(context.request.device());
  handle_->run_interruptibly([&] {
    const c10::StreamGuard guard(stream);
    call();
  });
  const std::lock_guard lock(mutex_);
  connected_.insert(peers.begin(), peers.end());
}

}  // namespace tutti::pytorch
