// Collectives on one input and one output.

#include "api/impl.h"
#include "collective/reentry.h"

namespace tutti {

void Communicator::Impl::fail_unless_refused() {
  const Error error = current_error();
  const bool is_refusal =
      error.code() == ErrorCode::invalid_argument || error.code() == ErrorCode::unsupported;
  if (is_refusal && !group_.health()->failed())
    throw group_.health()->members()->with_job_ranks(error);
  group_.health()->fail(error);
  throw_failure();
}

void Communicator::Impl::throw_failure() {
  // A reduce function would wait for its own call.
  if (!Reentry::is_inside(*group_.health())) {
    if (cuda::Engine* engine = shared_engine_) engine->let_go();
    group_.progress().drain();
  }
  post_.let_go();
  group_.health()->raise(group_.health()->error());
}

void Communicator::Impl::refuse_a_reduce_function() const {
  if (Reentry::is_inside(*group_.health()))
    refuse("a reduce function cannot call the communicator that it reduces for");
}

cuda::Engine& Communicator::Impl::engine() {
  if (!engine_) shared_engine_ = (engine_ = cuda::Engine::make(group_, post_)).get();
  return *engine_;
}

std::optional<Location> Communicator::Impl::locate_buffers(const Arguments& arguments,
                                                           StreamView stream, Call& call,
                                                           Plan& plan) const {
  std::optional<Location> location;
  const auto place = [&](const void* data, size_t bytes, const char* name) {
    const Region* region = data == nullptr ? nullptr : registry_.find(data, bytes);
    // An empty buffer may point anywhere, so it only counts where nothing else tells.
    if (data != nullptr && (bytes > 0 || (!location && !stream.is_set())))
      check_location(location, region != nullptr ? region->where : cuda::locate(data, stream),
                     name);
    return region;
  };
  const bool one_buffer = plan.in == plan.out && !plan.has_parts();
  const Region* in = arguments.in.count() > 0 && !one_buffer
                         ? place(plan.in, arguments.in.bytes(), "in")
                         : nullptr;
  const Region* out = place(plan.out, arguments.out.bytes(), "out");
  if (!location) place(plan.in, 0, "in");
  if (plan.from == Party::root && plan.to == Party::all) plan.in = plan.out;
  if (plan.in == plan.out && !plan.has_parts()) in = out;

  // Registration counts only where every rank has both buffers whole, and no rank's output is
  // another's input.
  const bool rooted = plan.to == Party::root || (plan.from == Party::root && plan.has_parts());
  const bool swaps = plan.from == Party::owner && plan.to == Party::owner && plan.in == plan.out;
  if (rooted || swaps || plan.bounds != nullptr || plan.bytes == 0) return location;
  call.in_region = in != nullptr ? in->id : 0;
  call.out_region = out != nullptr ? out->id : 0;
  if (in != nullptr && out != nullptr && !in->views.empty() && !out->views.empty()) {
    plan.in_region = in;
    plan.out_region = out;
  }
  return location;
}

void Communicator::Impl::settle_location(std::optional<Location> location, const Options& options,
                                         Call& call, bool between_pairs) {
  call.on_device = location ? location->is_device() : options.stream.is_set();
  if (!call.on_device) return check_host_options(options);
  if (options.function) refuse("function needs host buffers, but these are on a GPU");
  engine().vet(location ? std::optional(location->index()) : std::nullopt, options.stream,
               between_pairs);
}

Work Communicator::Impl::run_on_host(HostRoute& route, const Call& call, const Plan& plan,
                                     const Options& options) {
  Progress& progress = group_.progress();
  if (options.async) return progress.work(progress.submit(route, call, plan));
  progress.drain();
  group_.health()->check();
  try {
    const Reentry guard(*group_.health(), plan);
    route.run(call, plan);
  } catch (...) {
    // The others are in the call, so even a refusal from the user's function is a failure.
    group_.health()->raise(current_error());
  }
  return {};
}

Work Communicator::Impl::run(const Arguments& arguments, const Options& options) {
  Plan plan;
  const auto is_empty = [&] { return plan.bytes == 0 && plan.out_bounds == nullptr; };
  const auto describe = [&](Call& call) {
    describer_.describe(arguments, options, call, plan);
    if (is_empty()) return;
    const bool between_pairs = plan.out_bounds != nullptr;
    settle_location(locate_buffers(arguments, options.stream, call, plan), options, call,
                    between_pairs);
    if (between_pairs && call.on_device) vet_alltoallv_on_device(call, plan);
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    group_.health()->recorder().count_bytes(std::max(arguments.in.bytes(), arguments.out.bytes()));
    if (is_empty()) return Work();
    group_.choices().apply(call, plan);
    if (!call.on_device) return run_on_host(group_, call, plan, options);
    return plan.out_bounds != nullptr ? alltoallv_on_device(call, options)
                                      : engine_->run(call, plan, options);
  });
}

// An allreduce of one byte. The engine has its own byte on the device.
Work Communicator::Impl::barrier(const Options& options) {
  const Plan plan{{.ranks = group_.size(), .bytes = 1}, &barrier_token_, &barrier_token_};
  const auto describe = [&](Call& call) {
    check_options(options);
    call.collective = Collective::barrier;
    settle_location(std::nullopt, options, call);
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    return call.on_device ? engine_->run(call, plan, options)
                          : run_on_host(group_, call, plan, options);
  });
}

}  // namespace tutti
