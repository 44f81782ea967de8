#include "cuda/p2p/connection.h"

#include "core/test_hooks.h"
#include "cuda/p2p/tags.h"
#include "cuda/setup/device_setup.h"

namespace tutti::cuda {
namespace {
constexpr uint64_t kRecvBufferPurpose = 3;
constexpr uint64_t kFifosPurpose = 4;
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

P2pConnection::P2pConnection(HostComm& host_comm, P2pEngine& host_p2p, int peer, int device,
                             bool may_use_device_memory, milliseconds timeout)
    : host_comm_(host_comm), host_p2p_(host_p2p), peer_(peer), device_(device), timeout_(timeout) {
  if (host_comm.shares_process(peer) && swap(device) == device) same_gpu_peer_ = *swap(&counts_);
  const GpuPeerInfo own = peer_info_of(host_comm, device);
  const GpuPeerInfo theirs = swap(own);
  is_between_gpus_ = own.gpu != theirs.gpu;
  if (map_buffers(may_use_device_memory && host_comm.shares_host(peer)) &&
      ((!is_between_gpus_ && !test_hooks.lose_peer_writes) || writes_arrive())) {
    if (sends_by_kernel(own, theirs, host_comm.hosts().local_ranks(peer).size(),
                        host_comm.settings())) {
      open_channels();
      return;  // The DeviceQueue reports a kernel's waits to the monitor.
    }
    const bool lower = host_comm.rank() < peer;
    out_ = {&(**fifos_)[lower ? 0 : 1],
            {send_buffer_->data(), send_buffer_->data() + CopyFifo::kSlotBytes}};
    in_ = {&(**fifos_)[lower ? 1 : 0],
           {recv_buffer_->data(), recv_buffer_->data() + CopyFifo::kSlotBytes}};
  } else {
    recv_buffer_.reset();
    send_buffer_.reset();
    // `fifos_` stays pinned. Unpinning waits for all streams of the process, and another thread's
    // may be waiting for this rank.
    CopyFifos& fifos = *proxy_fifos_.emplace();
    proxy_.emplace(host_p2p, peer, fifos[0], fifos[1], timeout_);
    out_ = proxy_->send_end();
    in_ = proxy_->receive_end();
    agree(true);  // Pinning can wait for the GPU, which must not yet be waiting for us.
  }
  registration_.emplace(*host_comm.health(), static_cast<WatchedWait&>(*this));
}

bool P2pConnection::agree(bool own) { return swap(own) && own; }

void P2pConnection::queue_chunk(bool sending, std::byte* data, size_t bytes, uint32_t hash,
                                cudaStream_t stream) {
  sending ? out_.queue_send(data, bytes, hash, stream)
          : in_.queue_receive(data, bytes, hash, stream);
  count_chunks(sending, 1);
}

bool P2pConnection::works(const std::function<void()>& step) const try {
  step();
  return true;
} catch (const Error& error) {
  host_comm_.log()(LogLevel::info, "device messages to rank {} go through the host: {}", peer_,
                   message_of(error));
  return false;
}

bool P2pConnection::map_buffers(bool willing) {
  Descriptor recv_buffer;
  if (!agree(willing) || !agree(works([&] {
        recv_buffer = recv_buffer_.emplace(device_, 2 * CopyFifo::kSlotBytes).export_descriptor();
      })))
    return false;

  const Call call{.timeout = timeout_};
  const SetupSteps steps{host_comm_, call};
  steps.send_descriptor(peer_, kRecvBufferPurpose, recv_buffer);
  const bool lower = host_comm_.rank() < peer_;
  const Descriptor fifos =
      lower ? create_segment(sizeof(CopyFifos)) : steps.receive_descriptor(peer_, kFifosPurpose);
  if (lower) steps.send_descriptor(peer_, kFifosPurpose, fifos);
  const Descriptor send_buffer = steps.receive_descriptor(peer_, kRecvBufferPurpose);
  return agree(works([&] {
    fifos_.emplace(Mapping(fifos));
    send_buffer_.emplace(device_, recv_buffer_->size(), send_buffer);
  }));
}

// Between GPUs, a mapping can succeed and still lose what is written to it.
bool P2pConnection::writes_arrive() {
  const Stream stream(device_);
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

void P2pConnection::open_channels() {
  load_sendrecv_kernels();
  const Stream stream(device_);
  TUTTI_CHECK(cudaMemsetAsync(recv_buffer_->data(), 0, sizeof(RecvFifo), stream.get()));
  stream.synchronize();
  // The blocks of all ranks that may share this GPU must fit on it at once. Threads that use
  // several GPUs are taken to spread over all.
  int sharers = 0;
  for (int rank = 0; rank < host_comm_.size(); ++rank)
    sharers += host_comm_.shares_process(rank) ? 1 : 0;
  if (is_between_gpus_) sharers = static_cast<int>(divide_up(sharers, device_count()));
  const unsigned fitting = max_blocks_for(device_, host_comm_.settings(), 1.0 / sharers);
  const unsigned channels = std::min({fitting, swap(fitting), RecvFifo::kMaxChannels});
  const size_t slot_bytes =
      (2 * CopyFifo::kSlotBytes - sizeof(RecvFifo)) / channels / 2 / 512 * 512;
  direction_ = {.own = reinterpret_cast<RecvFifo*>(recv_buffer_->data()),
                .theirs = reinterpret_cast<RecvFifo*>(send_buffer_->data()),
                .slot_bytes = static_cast<uint32_t>(slot_bytes),
                .first = 0,
                .end = 0,
                .channels = static_cast<uint8_t>(channels),
                .peer = static_cast<uint8_t>(host_comm_.hosts().local_rank_of(peer_)),
                .sending = false,
                .wait_for_send = -1};
}

std::optional<Stall> P2pConnection::stall() {
  const uint64_t wanted = read(in_.fifo->wants);
  const uint64_t chunk = CopyFifo::chunk_of(wanted);
  const uint64_t flag = read(in_.fifo->headers[chunk % 2].flags[0]);
  const uint64_t next = read(out_.fifo->wants_room);
  // A proxied chunk is a host message, which has a wait of its own.
  Stall stall{.peer = peer_,
              .timeout = timeout_,
              .in_flight = is_proxied() ? InFlight::until_end : InFlight::none};
  if (read(in_.fifo->head) < chunk && flag != wanted && CopyFifo::chunk_of(flag) <= chunk) {
    stall.progress = wanted;
    stall.mismatched = CopyFifo::chunk_of(flag) == chunk;
    return stall;
  }
  stall.progress = next;
  return read(out_.fifo->head) + 2 < next ? std::optional(stall) : std::nullopt;
}

void P2pConnection::unblock() {
  write(out_.fifo->sender_gave_up, 1);
  write(out_.fifo->head, kReleased);
  for (CopyFifo::SlotHeader& header : in_.fifo->headers) {
    for (uint64_t& flag : header.flags) write(flag, kReleased);
  }
}

std::optional<Error> P2pConnection::pending_error() {
  if (read(in_.fifo->sender_gave_up) == 0) return std::nullopt;
  return Error(ErrorCode::peer_lost, fmt::format("rank {} gave up", peer_), {peer_});
}

}  // namespace tutti::cuda
