#include "cuda/p2p/connection.h"

#include "core/test_hooks.h"
#include "cuda/p2p/tags.h"
#include "cuda/setup/device_setup.h"
#include "transport/topology/topology.h"

namespace tutti::cuda {
namespace {
constexpr uint64_t kRecvBufferPurpose = 3;
constexpr uint64_t kFifosPurpose = 4;
constexpr uint64_t kHostFifosPurpose = 5;
// The memory of one direction.
constexpr size_t kFifoBytes = 2 * CopyFifo::kSlotBytes;
// In device memory, its end holds the states of both directions.
constexpr size_t kStatesOffset = kFifoBytes - 2 * sizeof(DirectionState);
}  // namespace

template <class T>
T P2pConnection::swap(T own) {
  T theirs{};
  // NOLINTBEGIN(bugprone-sizeof-expression): T may be a pointer.
  const std::array ops{P2pOp{true, reinterpret_cast<std::byte*>(&own), sizeof(T), DataType::u8,
                             peer_, kHandshakeTag},
                       P2pOp{false, reinterpret_cast<std::byte*>(&theirs), sizeof(T), DataType::u8,
                             peer_, kHandshakeTag}};
  // NOLINTEND(bugprone-sizeof-expression)
  host_p2p_.submit(ops, timeout_, false);
  return theirs;
}

P2pConnection::P2pConnection(HostComm& host_comm, P2pEngine& host_p2p, int peer,
                             const Stream& stream, PeerAccess peer_access, milliseconds timeout)
    : host_comm_(host_comm),
      host_p2p_(host_p2p),
      peer_(peer),
      device_(stream.device()),
      timeout_(timeout) {
  if (host_comm.shares_process(peer) && swap(device_) == device_) same_gpu_peer_ = *swap(&counts_);
  const GpuPeerInfo own = peer_info_of(host_comm, device_);
  const GpuPeerInfo theirs = swap(own);
  is_between_gpus_ = own.gpu != theirs.gpu;
  const bool by_kernel = sends_by_kernel(own, theirs, host_comm.hosts().local_ranks(peer).size(),
                                         host_comm.settings());
  const bool lower = host_comm.rank() < peer;
  const bool is_mapped =
      map_buffers(allows(peer_access, theirs)) &&
      ((!is_between_gpus_ && !test_hooks.lose_peer_writes) || writes_arrive(stream));
  if (!is_mapped) {
    recv_buffer_.reset();
    send_buffer_.reset();
    // `fifos_` stays pinned. Unpinning waits for all streams of the process, and another thread's
    // may be waiting for this rank.
  }
  // The DeviceQueue reports a kernel's waits to the monitor.
  if (by_kernel && is_mapped) {
    open_channels(recv_buffer_->data(), send_buffer_->data(), stream);
    return;
  }
  if (by_kernel && pin_host_fifos()) {
    std::byte* both = host_fifos_->get();
    open_channels(both + (lower ? 0 : kFifoBytes), both + (lower ? kFifoBytes : 0), stream);
    return;
  }
  if (is_mapped) {
    copy_fifos_ = {{&(**fifos_)[lower ? 0 : 1],
                    {send_buffer_->data(), send_buffer_->data() + CopyFifo::kSlotBytes}},
                   {&(**fifos_)[lower ? 1 : 0],
                    {recv_buffer_->data(), recv_buffer_->data() + CopyFifo::kSlotBytes}}};
  } else {
    auto& [out, in] = *proxy_fifos_.emplace();
    proxies_.emplace_back(host_p2p, out, peer, true, kProxyTag);
    proxies_.emplace_back(host_p2p, in, peer, false, kProxyTag);
    copy_fifos_ = {out.stream_end(), in.stream_end()};
    agree(true);  // Pinning can wait for the GPU, which must not yet be waiting for us.
  }
  registration_.emplace(*host_comm.health(), static_cast<WatchedWait&>(*this));
}

bool P2pConnection::agree(bool own) { return swap(own) && own; }

bool P2pConnection::progress() {
  const bool has_sent = proxies_.front().progress(send_timeout_);
  return proxies_.back().progress(receive_timeout_) || has_sent;
}

void P2pConnection::note_timeout(bool sending, milliseconds timeout) {
  std::atomic<milliseconds>& longest = sending ? send_timeout_ : receive_timeout_;
  const CopyFifoEnd& end = copy_fifo(sending);
  longest = std::max(timeout, read(end.fifo->head) < end.chunks ? longest.load() : 0ms);
}

Direction P2pConnection::direction(bool sending) const {
  Direction direction = direction_.value();
  direction.sending = sending;
  direction.state += sending ? 1 : 0;
  return direction;
}

bool P2pConnection::works(const std::function<void()>& step) const try {
  step();
  return true;
} catch (const Error& error) {
  host_comm_.log()(LogLevel::info, "device messages to rank {} go through the host: {}", peer_,
                   message_of(error));
  return false;
}

bool P2pConnection::allows(PeerAccess peer_access, const GpuPeerInfo& theirs) {
  if (!host_comm_.shares_host(peer_)) return false;
  std::array<char, 32> bus_id{};
  pci_bus_id(device_).copy(bus_id.data(), bus_id.size() - 1);
  bus_id = swap(bus_id);
  if (peer_access != PeerAccess::not_through_cpu) return peer_access == PeerAccess::any;
  return find_link(device_, bus_id.data(), theirs.gpu) != GpuLink::through_cpu;
}

bool P2pConnection::map_buffers(bool willing) {
  Descriptor recv_buffer;
  if (!agree(willing) || !agree(works([&] {
        recv_buffer = recv_buffer_.emplace(device_, kFifoBytes).export_descriptor();
      })))
    return false;

  const Call call{.timeout = timeout_};
  const SetupSteps steps{host_comm_, call};
  steps.send_descriptor(peer_, kRecvBufferPurpose, recv_buffer);
  Mapping fifos = share_segment(kFifosPurpose, sizeof(CopyFifos));
  const Descriptor send_buffer = steps.receive_descriptor(peer_, kRecvBufferPurpose);
  return agree(works([&] {
    fifos_.emplace(std::move(fifos));
    send_buffer_.emplace(device_, recv_buffer_->size(), send_buffer);
  }));
}

Mapping P2pConnection::share_segment(uint64_t purpose, size_t bytes) const {
  const Call call{.timeout = timeout_};
  const SetupSteps steps{host_comm_, call};
  if (host_comm_.rank() > peer_) return Mapping(steps.receive_descriptor(peer_, purpose));
  const Descriptor segment = create_segment(bytes);
  steps.send_descriptor(peer_, purpose, segment);
  return Mapping(segment);
}

// A rank's FIFO lies on its GPU's NUMA node, so it must be placed before either rank pins it.
bool P2pConnection::pin_host_fifos() {
  Mapping pages = share_segment(kHostFifosPurpose, 2 * kFifoBytes);
  Topology::of_this_host().place_near(
      pci_bus_id(device_), pages.data() + (host_comm_.rank() < peer_ ? 0 : kFifoBytes), kFifoBytes);
  agree(true);
  return agree(works([&] {
    states_.emplace(2, device_);
    host_fifos_.emplace(std::move(pages));
  }));
}

// Between GPUs, a mapping can succeed and still lose what is written to it.
bool P2pConnection::writes_arrive(const Stream& stream) {
  const auto copy = [&](void* to, const void* from) {
    works([&] {
      queue_copy(to, from, sizeof(uint64_t), stream.get());
      stream.synchronize();
    });
  };
  const uint64_t word = mix(Clock::now().time_since_epoch().count(), peer_);
  if (!test_hooks.lose_peer_writes) copy(send_buffer_->data(), &word);
  const uint64_t expected = swap(word);
  uint64_t found = 0;
  copy(&found, recv_buffer_->data());
  if (found != expected)
    host_comm_.log()(LogLevel::warn,
                     "writes from rank {} are lost, so its device messages go through the host",
                     peer_);
  return agree(found == expected);
}

void P2pConnection::open_channels(std::byte* own, std::byte* theirs, const Stream& stream) {
  load_sendrecv_kernels();
  auto* states =
      host_fifos_ ? states_->data() : reinterpret_cast<DirectionState*>(own + kStatesOffset);
  if (!host_fifos_) clear(own, sizeof(RecvFifo), stream);
  clear(states, 2 * sizeof(DirectionState), stream);
  // The blocks of all ranks that may share this GPU must fit on it at once. Threads that use
  // several GPUs are taken to spread over all.
  int sharers = 0;
  for (int rank = 0; rank < host_comm_.size(); ++rank)
    sharers += host_comm_.shares_process(rank) ? 1 : 0;
  if (is_between_gpus_) sharers = static_cast<int>(divide_up(sharers, device_count()));
  // An open receive keeps its blocks, so those from all other GPUs must leave room for other work.
  if (is_between_gpus_)
    sharers *= static_cast<int>(host_comm_.hosts().local_ranks(peer_).size()) - 1;
  const unsigned fitting = max_blocks_for(device_, host_comm_.settings(), 1.0 / sharers);
  const unsigned channels = std::min(
      {fitting, swap(fitting), host_fifos_ ? thresholds.pinned_blocks : RecvFifo::kMaxChannels});
  const size_t slot_bytes = (kStatesOffset - sizeof(RecvFifo)) / channels / 2 / 512 * 512;
  direction_ = {.own = reinterpret_cast<RecvFifo*>(own),
                .theirs = reinterpret_cast<RecvFifo*>(theirs),
                .state = states,
                .slot_bytes = static_cast<uint32_t>(slot_bytes),
                .first = 0,
                .end = 0,
                .channels = static_cast<uint8_t>(channels),
                .peer = static_cast<uint8_t>(host_comm_.hosts().local_rank_of(peer_)),
                .sending = false,
                .wait_for_send = -1};
}

// A proxied chunk is a host message, which has a wait of its own.
void P2pConnection::add_stalls(std::vector<Stall>& stalls) {
  copy_fifos_.add_stalls(
      {.peer = peer_, .in_flight = is_proxied() ? InFlight::until_end : InFlight::none},
      send_timeout_, receive_timeout_, stalls);
}

void P2pConnection::unblock() { copy_fifos_.unblock(); }

}  // namespace tutti::cuda
