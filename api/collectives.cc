// Collectives on one input and one output.

#include "api/impl.h"
#include "collective/reentry.h"
#include "core/compression.h"
#include "core/thresholds.h"

namespace tutti {

void Communicator::Impl::fail_unless_refused() {
  const Error error = current_error();
  const bool is_refusal =
      error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unsupported;
  if (is_refusal && !host_comm_.health()->failed())
    throw host_comm_.health()->members()->with_job_ranks(error);
  host_comm_.health()->fail(error);
  throw_failure();
}

void Communicator::Impl::throw_failure() {
  // A reduce function would wait for its own call.
  if (!Reentry::is_inside(*host_comm_.health())) {
    if (cuda::Engine* engine = shared_engine_) engine->release_buffers();
    host_comm_.progress().drain();
  }
  host_p2p_.release_buffers();
  host_comm_.health()->raise(host_comm_.health()->error());
}

void Communicator::Impl::throw_if_in_reduce_function() const {
  if (Reentry::is_inside(*host_comm_.health()))
    throw_invalid("a reduce function cannot call the communicator that it reduces for");
}

cuda::Engine& Communicator::Impl::engine() {
  if (!engine_) shared_engine_ = (engine_ = cuda::Engine::make(host_comm_, host_p2p_)).get();
  return *engine_;
}

[[gnu::always_inline]] inline std::optional<Location> Communicator::Impl::locate_buffers(
    const Arguments& arguments, StreamView stream, Call& call, Plan& plan) const {
  std::optional<Location> location;
  cuda::Locator locate(stream);
  const auto place = [&](const void* data, size_t bytes, const char* name) {
    const Region* region = data == nullptr ? nullptr : registry_.find(data, bytes);
    // An empty buffer may point anywhere, so it only counts where nothing else tells.
    if (data != nullptr && (bytes > 0 || (!location && !stream.is_set())))
      check_location(location, region != nullptr ? region->where : locate(data), name);
    return region;
  };
  const bool one_buffer = plan.in == plan.out && !plan.has_parts();
  const Region* in = arguments.in.count() > 0 && !one_buffer
                         ? place(plan.in, arguments.in.bytes(), "in")
                         : nullptr;
  const Region* out = place(plan.out, arguments.out.bytes(), "out");
  if (!location) place(plan.in, 0, "in");
  if (plan.is_broadcast()) plan.in = plan.out;
  if (plan.in == plan.out && !plan.has_parts()) in = out;

  // Registration counts only where every rank has both buffers whole, and no rank's output is
  // another's input.
  const bool rooted = plan.to == Role::root || (plan.from == Role::root && plan.has_parts());
  const bool overwrites_input = plan.is_alltoall() && plan.in == plan.out;
  if (rooted || overwrites_input || plan.bounds != nullptr || plan.bytes == 0) return location;
  call.in_region = in != nullptr ? in->id : 0;
  call.out_region = out != nullptr ? out->id : 0;
  if (in != nullptr && out != nullptr && !in->peer_data.empty() && !out->peer_data.empty()) {
    plan.whole.in_region = in;
    plan.whole.out_region = out;
  }
  return location;
}

bool Communicator::Impl::is_on_device(std::optional<Location> location, const Options& options) {
  const bool on_device = location ? location->is_device() : options.stream.is_set();
  if (!on_device) check_host_options(options);
  if (on_device && options.function)
    throw_invalid("function needs host buffers, but these are on a GPU");
  return on_device;
}

cuda::StreamInfo Communicator::Impl::validate_location(std::optional<Location> location,
                                                       const Options& options, Call& call) {
  call.on_device = is_on_device(location, options);
  if (!call.on_device) return {};
  return noted_in(call, engine().validate(device_of(location), options.stream));
}

// All ranks get the same answer. On one host, only the `pinned` route acts on it.
[[gnu::always_inline]] inline bool Communicator::Impl::compression_pays(const Call& call,
                                                                        const Plan& plan) const {
  return saves_bytes(call.compression, call.type) &&
         plan.whole_bytes() >= thresholds.compressed_bytes &&
         (call.on_device || !host_comm_.on_one_host()) && !host_comm_.settings().reproducible;
}

Work Communicator::Impl::run_on_host(HostRoute& route, const Call& call, const Plan& plan,
                                     const Options& options) {
  Progress& progress = host_comm_.progress();
  if (options.async) return progress.work(progress.submit(route, call, plan));
  progress.drain();
  host_comm_.health()->check();
  try {
    const Reentry guard(*host_comm_.health(), plan);
    route.run(call, plan);
  } catch (...) {
    // The others are in the call, so even a refusal from the user's function is a failure.
    host_comm_.health()->raise(current_error());
  }
  return {};
}

Work Communicator::Impl::run(const Arguments& arguments, const Options& options) {
  Plan plan;
  cuda::StreamInfo where;
  std::span<P2pOp> ops;  // Of a device alltoallv.
  // In an alltoallv, other ranks may have data though this one has none.
  const auto is_empty = [&] { return plan.bytes == 0 && !plan.is_alltoallv(); };
  const auto describe = [&](Call& call) {
    call_builder_.describe(arguments, options, call, plan);
    if (is_empty()) return;
    const std::optional<Location> location = locate_buffers(arguments, options.stream, call, plan);
    call.on_device = is_on_device(location, options);
    if (compression_pays(call, plan)) plan.compression = call.compression;
    if (!call.on_device) return;
    if (plan.is_alltoallv()) {
      ops = alltoallv_ops(call, plan);
      where = engine().validate_exchange(device_of(location), options.stream, ops,
                                         cuda::ExchangeKind::alltoallv);
    } else {
      where = engine().validate(device_of(location), options.stream);
    }
    noted_in(call, where);
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    host_comm_.health()->recorder().count_bytes(
        std::max(arguments.in.bytes(), arguments.out.bytes()));
    if (is_empty()) return Work();
    host_comm_.tuning_rules().apply(call, plan);
    plan.dispatch_log = host_comm_.dispatch_log();
    if (!call.on_device) return run_on_host(host_comm_, call, plan, options);
    if (plan.is_alltoallv()) return engine_->alltoallv(where, call, ops, options);
    return engine_->run(where, call, plan, options);
  });
}

// An allreduce of one byte. The engine has its own byte on the device.
Work Communicator::Impl::barrier(const Options& options) {
  Plan plan{{.ranks = host_comm_.size(), .bytes = 1}, &barrier_token_, &barrier_token_};
  plan.dispatch_log = host_comm_.dispatch_log();
  cuda::StreamInfo where;
  const auto describe = [&](Call& call) {
    check_options(options);
    call.collective = Collective::barrier;
    where = validate_location(std::nullopt, options, call);
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    return call.on_device ? engine_->run(where, call, plan, options)
                          : run_on_host(host_comm_, call, plan, options);
  });
}

}  // namespace tutti
