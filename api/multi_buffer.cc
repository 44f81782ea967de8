// Collectives on several buffers of one rank: replicas and batches.

#include "api/impl.h"

namespace tutti {

Work Communicator::Impl::run_replicas(Collective collective, const std::vector<Replica>& replicas,
                                      int root, int root_replica, const Options& options) {
  Plan plan{{.from = collective == Collective::broadcast ? Role::root : Role::all,
             .ranks = host_comm_.size(),
             .root = root}};
  plan.dispatch_log = host_comm_.dispatch_log();
  cuda::StreamInfo where;
  const auto describe = [&](Call& call) {
    check_options(options);
    check_rank(root, host_comm_.size(), "root");
    if (replicas.empty()) throw_invalid("replicas is empty");
    if (root_replica < 0 || (root == host_comm_.rank() && root_replica >= std::ssize(replicas))) {
      throw_invalid("root_replica is {}, but the replicas are 0 to {}", root_replica,
                    replicas.size() - 1);
    }
    const Buffer& first = replicas[0].buffer;
    buffer_refs_.clear();
    replica_streams_.clear();
    for (const auto& [buffer, stream] : replicas) {
      check_buffer(buffer, "a replica");
      if (plan.reduces()) check_reducible(buffer, collective);
      if (buffer.type() != first.type() || buffer.count() != first.count()) {
        throw_invalid("replica {} is {} x {}, but replica 0 is {} x {}", buffer_refs_.size(),
                      name(buffer.type()), buffer.count(), name(first.type()), first.count());
      }
      const StreamView own = stream.is_set() ? stream : options.stream;
      const Location location =
          buffer.count() > 0 ? cuda::locate(buffer.data(), own) : Location::host();
      if (location.is_device())
        replica_streams_.push_back({location.index(), own});
      else if (buffer.count() > 0)
        check_host_options({.stream = own});
      buffer_refs_.push_back({static_cast<std::byte*>(buffer.data()), buffer.bytes()});
    }
    call.on_device = !replica_streams_.empty();
    if (call.on_device && replica_streams_.size() < buffer_refs_.size())
      throw_invalid("some replicas are on the host, and some on a GPU");
    if (call.on_device && options.function)
      throw_invalid("function needs host buffers, but these are on a GPU");
    check_disjoint(buffer_refs_, "replicas", sorted_);

    call.collective = collective;
    call.type = first.type();
    call.count = first.count();
    call.root = root;
    call.counts = Call::kReplicas + (options.op == Op::avg && plan.reduces() ? replicas.size() : 0);
    plan.unit = static_cast<uint8_t>(size_of(call.type));
    plan.bytes = first.bytes();
    plan.whole.buffers = buffer_refs_;
    plan.whole.root_buffer = root_replica;
    describe_reduction(options, static_cast<uint32_t>(host_comm_.size() * replicas.size()), call,
                       plan);
    if (call.on_device) where = noted_in(call, engine().validate_replicas(replica_streams_));
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    host_comm_.health()->recorder().count_bytes(plan.bytes * replicas.size());
    return call.on_device ? engine_->run_replicas(where, call, plan, replica_streams_, options)
                          : run_on_host(replica_route_, call, plan, options);
  });
}

Work Communicator::Impl::run_batch(const std::vector<Buffer>& buffers, const Options& options) {
  Plan plan{{.ranks = host_comm_.size()}};
  plan.dispatch_log = host_comm_.dispatch_log();
  cuda::StreamInfo where;
  const auto describe = [&](Call& call) {
    const std::optional<Location> location =
        call_builder_.describe_batch(buffers, options, call, plan);
    if (location) where = validate_location(location, options, call);
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    host_comm_.health()->recorder().count_bytes(call.count * plan.unit);
    return call.on_device ? engine_->run_batch(where, call, plan, options)
                          : run_on_host(batch_route_, call, plan, options);
  });
}

}  // namespace tutti
