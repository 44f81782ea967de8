// Sends and receives.

#include <memory_resource>

#include "api/impl.h"

namespace tutti {
namespace {

// A receive may not overlap anything else in the exchange; sends may overlap each other.
void check_overlaps(std::span<const P2pOp> ops, std::pmr::memory_resource& memory) {
  std::pmr::vector<const P2pOp*> sorted(&memory);
  sorted.reserve(ops.size());
  for (const P2pOp& op : ops) {
    if (op.bytes > 0) sorted.push_back(&op);
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const P2pOp* a, const P2pOp* b) { return std::less()(a->data, b->data); });
  const P2pOp* furthest = nullptr;  // Of those so far, the one that ends last.
  for (const P2pOp* next : sorted) {
    const bool overlaps =
        furthest != nullptr && overlap(furthest->data, furthest->bytes, next->data, next->bytes);
    if (overlaps && !(furthest->sending && next->sending)) {
      throw_invalid("the receive from rank {} overlaps another buffer of the exchange",
                    (next->sending ? furthest : next)->peer);
    }
    if (!overlaps || next->data + next->bytes > furthest->data + furthest->bytes) furthest = next;
  }
}

const char* name_of(std::span<const P2pOp> ops) {
  if (ops.size() != 1) return "exchange";
  return ops[0].sending ? "send" : "recv";
}

P2pRecord record_of(const P2pOp& op) {
  return {op.bytes / size_of(op.type), op.peer, op.tag, op.type, static_cast<uint8_t>(op.sending)};
}

}  // namespace

Work Communicator::Impl::exchange(std::span<const Send> sends, std::span<const Receive> receives,
                                  const Options& options) {
  // Host messages do not take the lock: one thread may send while another waits in a receive.
  const CallGate::Unordered in_call(gate_);
  std::array<std::byte, 2 * kKiB> room;
  std::pmr::monotonic_buffer_resource memory(&room, sizeof room);
  std::pmr::vector<P2pOp> ops(&memory);
  ops.reserve(sends.size() + receives.size());
  if (host_comm_.health()->failed()) throw_failure();
  check_options(options);
  if (options.scale || options.function)
    throw_invalid("a send or receive reduces nothing, and so takes no scale or function");
  if (options.defer_timeout && !options.async) throw_invalid("defer_timeout needs async");
  std::optional<Location> location;
  cuda::Locator locate(options.stream);
  const auto add = [&](bool sending, const ConstBuffer& buffer, int peer, int tag) {
    check_buffer(buffer, sending ? "in" : "out");
    if (sending || peer != any_source) check_rank(peer, host_comm_.size(), "peer");
    if (tag < 0) throw_invalid("tag is negative ({})", tag);
    if (buffer.count() > 0) check_location(location, locate(buffer.data()), sending ? "in" : "out");
    ops.push_back({sending, static_cast<std::byte*>(const_cast<void*>(buffer.data())),
                   buffer.bytes(), buffer.type(), peer, tag, false, options.subtype});
  };
  for (const auto& [out, peer, tag] : receives) add(false, out, peer, tag);
  for (const auto& [in, peer, tag] : sends) add(true, in, peer, tag);
  if (ops.size() > 1) check_overlaps(ops, memory);

  for (const P2pOp& op : ops) host_comm_.health()->recorder().add(record_of(op));
  const TraceScope scope(host_comm_, name_of(ops), [&] {
    return ops.size() == 1 ? describe(record_of(ops[0]))
                           : fmt::format("{} sends, {} receives", sends.size(), receives.size());
  });
  try {
    if (!is_on_device(location, options)) {
      log_host_p2p(ops);
      return host_p2p_.submit(ops, options.timeout, options.async, options.defer_timeout);
    }
    if (options.defer_timeout) throw_invalid("defer_timeout needs host buffers");
    for (const P2pOp& op : ops) {
      if (op.peer == any_source) throw_invalid("peer is any_source, which needs a host buffer");
    }
    const auto lock = lock_calls();
    const cuda::StreamInfo where = engine().validate_exchange(device_of(location), options.stream,
                                                              ops, cuda::ExchangeKind::messages);
    return engine_->exchange(where, ops, options);
  } catch (...) {
    fail_unless_refused();
  }
}

void Communicator::Impl::log_host_p2p(std::span<const P2pOp> ops) {
  DispatchLog* log = host_comm_.dispatch_log();
  if (log == nullptr) return;
  const auto route_of = [&](const P2pOp& op) -> std::string_view {
    if (op.peer == host_comm_.rank()) return kLocalRoute;
    const bool is_near =
        op.peer == any_source ? host_comm_.on_one_host() : host_comm_.shares_host(op.peer);
    return name(is_near ? RouteKind::memory : RouteKind::network);
  };
  for (const char* route : {kLocalRoute, name(RouteKind::memory), name(RouteKind::network)}) {
    if (std::any_of(ops.begin(), ops.end(), [&](const P2pOp& op) { return route_of(op) == route; }))
      log->add({}, {route});
  }
}

// The engine sets the tags, once the call has its signature.
std::span<P2pOp> Communicator::Impl::alltoallv_ops(const Call& call, const Plan& plan) {
  p2p_ops_.clear();
  for (int peer = 0; peer < host_comm_.size(); ++peer) {
    const Range out = plan.out_part(peer);
    p2p_ops_.push_back({true, const_cast<std::byte*>(plan.in) + plan.bounds[peer],
                        plan.part(peer).size, call.type, peer, 0});
    p2p_ops_.push_back({false, plan.out + out.begin, out.size, call.type, peer, 0});
  }
  return p2p_ops_;
}

}  // namespace tutti
