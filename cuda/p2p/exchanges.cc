#include "cuda/p2p/exchanges.h"

#include <algorithm>

#include "transport/ucx/rdma_nics.h"

namespace tutti::cuda {

void Exchanges::set_up(const Call& call, DeviceSetup& device_setup) {
  device_setup_ = &device_setup;
  if (device_setup.kind != RouteKind::nccl) return;
  const SetupContext setup =
      device_setup.setup(host_comm_, call, queues_.of_messages(host_comm_.rank(), true));
  // A message that was sent before the set-up may be received after it, so its pair must keep their
  // connection. And one exchange cannot use both ways at once.
  std::string why_not = "some came before the first collective: call prepare() first";
  try {
    if (setup.all_agree(!p2p_.has_connections()))
      device_setup.message_route = make_nccl_message_route(setup);
  } catch (const Unusable& cause) {
    why_not = "NCCL cannot make a second communicator: " + message_of(cause);
  }
  if (!device_setup.message_route && host_comm_.rank() == 0)
    host_comm_.log()(LogLevel::warn, "device messages do not take the nccl route, since {}",
                     why_not);
}

DeviceRoute* Exchanges::route_of(const StreamInfo& where, ExchangeKind kind) const {
  if (device_setup_ == nullptr) return nullptr;
  if (kind == ExchangeKind::messages) return device_setup_->message_route.get();
  DeviceRoute* route = device_setup_->route.get();
  if (route == nullptr || device_setup_->message_route) return route;
  const bool has_outboxes = device_setup_->kind == RouteKind::shared_gpu && !where.is_captured();
  return has_outboxes || route->has_model_kernels() ? route : nullptr;
}

// Lists in `joined_` the queues of an exchange, and takes out the one that it signals to. With
// `by_direction`, it stands in the queue of each direction that it uses.
DeviceQueue& Exchanges::find_queues(const Exchange& exchange, bool by_direction) {
  joined_.clear();
  for (const P2pOp& op : exchange.ops) {
    if (by_direction && op.peer != host_comm_.rank())
      joined_.push_back(&queues_.of_messages(op.peer, op.sending));
  }
  DeviceQueue* own = &queues_.of_collectives();
  if (exchange.kind == ExchangeKind::messages)
    own = joined_.empty() ? &queues_.of_messages(host_comm_.rank(), true) : joined_[0];
  std::sort(joined_.begin(), joined_.end());
  joined_.erase(std::unique(joined_.begin(), joined_.end()), joined_.end());
  std::erase(joined_, own);
  return *own;
}

P2pConnection::PeerAccess Exchanges::peer_access() const {
  using enum P2pConnection::PeerAccess;
  if (host_comm_.settings().route == RouteKind::pinned) return none;
  return device_setup_ != nullptr && device_setup_->is_slow_through_cpu ? not_through_cpu : any;
}

// A group that only ever sends, such as a pipeline's, has no set-up that could warn.
void Exchanges::advise_to_prepare(std::span<const P2pOp> ops) {
  static std::atomic<bool> has_warned{false};
  const auto stays_on_host = [&](const P2pOp& op) { return host_comm_.shares_host(op.peer); };
  if (has_left_host_ || std::all_of(ops.begin(), ops.end(), stays_on_host)) return;
  has_left_host_ = true;
  const Settings& settings = host_comm_.settings();
  const bool may_take_nccl =
      settings.route == RouteKind::nccl ||
      (settings.route == RouteKind::automatic && allows_nccl(settings) && has_usable_rdma_nic());
  if (!may_take_nccl || has_warned.exchange(true)) return;
  host_comm_.log()(LogLevel::warn,
                   "device messages to other hosts pass through host memory: to let NCCL carry "
                   "them, call prepare() before the first");
}

Work Exchanges::submit(const StreamInfo& where, Call call, const Exchange& exchange,
                       milliseconds timeout, bool is_blocking) {
  const DeviceScope scope(where.device);
  call.on_device = true;
  call.timeout = host_comm_.health()->timeout_or_default(timeout);
  DeviceRoute* route = route_of(where, exchange.kind);
  DeviceQueue& queue = find_queues(exchange, route == nullptr);
  uses_.clear();
  for (const P2pOp& op : exchange.ops) uses_.push_back({op.data, op.bytes, !op.sending});
  const bool is_one_kernel = route != nullptr && route->has_model_kernels();
  if (is_one_kernel) replay_counter_.watch_if_captured(where, route->replay_counts());
  const Submission submission{where, call,         is_blocking, is_one_kernel,
                              uses_, exchange.ops, joined_,     queues_.all()};
  DispatchLog* log = host_comm_.dispatch_log();
  if (route != nullptr) {
    if (log != nullptr)
      log->add(call, {name(device_setup_->kind), "", is_one_kernel ? "dynamic" : ""});
    return queue.submit(submission, [&](const StreamOp& stream_op) {
      if (!is_one_kernel) p2p_.queue_own_messages(exchange.ops, stream_op.stream);
      route->exchange(host_p2p_, call, exchange, stream_op);
    });
  }
  if (device_setup_ == nullptr) advise_to_prepare(exchange.ops);
  p2p_.connect(where, exchange.ops, call.timeout, peer_access());
  queue.note_message_timeout(where, call.timeout);
  return queue.submit(submission, [&](const StreamOp& stream_op) {
    p2p_.enqueue(exchange, where.device, call.timeout, stream_op);
    if (log != nullptr) p2p_.log_dispatches(*log, call);
  });
}

}  // namespace tutti::cuda
