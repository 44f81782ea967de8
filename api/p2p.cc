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

P2pRecord record_of(const P2pOp& op) {
  return {op.bytes / size_of(op.type), op.peer, op.tag, op.type, static_cast<uint8_t>(op.sending)};
}

}  // namespace

Work Communicator::Impl::exchange(std::span<const Send> sends, std::span<const Receive> receives,
                                  const Options& options) {
  // Host messages do not take the lock: one thread may send while another waits in a receive.
  std::array<std::byte, 2 * kKiB> room;
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  std::pmr::vector<P2pOp> ops(&memory);
  ops.reserve(sends.size() + receives.size());
  if (host_comm_.health()->failed()) throw_failure();
  check_options(options);
  if (options.scale || options.function)
    throw_invalid("a send or receive reduces nothing, and so takes no scale or function");
  std::optional<Location> location;
  const auto add = [&](bool sending, const ConstBuffer& buffer, int peer, int tag) {
    check_buffer(buffer, sending ? "in" : "out");
    if (sending || peer != any_source) check_rank(peer, host_comm_.size(), "peer");
    if (tag < 0) throw_invalid("tag is negative ({})", tag);
    if (buffer.count() > 0)
      check_location(location, cuda::locate(buffer.data(), options.stream), sending ? "in" : "out");
    ops.push_back({sending, static_cast<std::byte*>(const_cast<void*>(buffer.data())),
                   buffer.bytes(), buffer.type(), peer, tag});
  };
  for (const auto& [out, peer, tag] : receives) add(false, out, peer, tag);
  for (const auto& [in, peer, tag] : sends) add(true, in, peer, tag);
  if (ops.size() > 1) check_overlaps(ops, memory);

  for (const P2pOp& op : ops) host_comm_.health()->recorder().note(record_of(op));
  const TraceScope scope(host_comm_,
                         ops.size() != 1 ? "exchange"
                         : sends.empty() ? "recv"
                                         : "send",
                         [&] {
                           return ops.size() == 1 ? describe(record_of(ops[0]))
                                                  : fmt::format("{} sends, {} receives",
                                                                sends.size(), receives.size());
                         });
  try {
    if (!(location ? location->is_device() : options.stream.is_set())) {
      check_host_options(options);
      return host_p2p_.submit(ops, options.timeout, options.async);
    }
    for (const P2pOp& op : ops) {
      if (op.peer == any_source) throw_invalid("peer is any_source, which needs a host buffer");
    }
    const auto lock = lock_calls();
    Call unused;
    resolve_location(location, options, unused, true);
    engine_->validate_p2p(ops);
    return engine_->exchange(ops, options);
  } catch (...) {
    fail_unless_refused();
  }
}

// Only the two ranks of a pair know their count, so these are sends and receives.
void Communicator::Impl::validate_device_alltoallv(const Call& call, const Plan& plan) {
  p2p_ops_.clear();
  for (int peer = 0; peer < host_comm_.size(); ++peer) {
    const Range out = plan.out_part(peer);
    p2p_ops_.push_back({true, const_cast<std::byte*>(plan.in) + plan.bounds[peer],
                        plan.part(peer).size, call.type, peer, -1});
    p2p_ops_.push_back({false, plan.out + out.begin, out.size, call.type, peer, -1});
  }
  engine_->validate_p2p(p2p_ops_);
}

Work Communicator::Impl::alltoallv_on_device(const Call& call, const Options& options) {
  for (P2pOp& op : p2p_ops_) op.tag = -2 - static_cast<int>(call.signature >> 34);
  return engine_->exchange(p2p_ops_, options);
}

}  // namespace tutti
