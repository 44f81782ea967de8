// Carries each pair's byte stream as UCX tagged messages, one in flight in each direction.
//
// The two ranks exchange their UCX addresses and random receive tags over an out-of-band (OOB) TCP
// connection, which the job's key authenticates. That socket stays open, because its end shows that
// the peer is gone.
//
// Data is copied through bounce buffers. UCX keeps using a buffer after a collective has failed,
// when the caller may already have freed its own.

#include "transport/ucx/ucx_transport.h"

#include <condition_variable>
#include <cstring>

#include "core/hash.h"
#include "core/threads.h"
#include "core/wire.h"
#include "transport/ucx/ucx_library.h"

namespace tutti {
namespace {

constexpr size_t kMaxUcxMessage = 512 * kKiB;
constexpr size_t kMaxUcxAddressFrame = 64 * kKiB;
// How long to keep waiting after the OOB socket has closed: UCX's last messages may arrive later.
constexpr auto kUcxDrainTime = 200ms;

// Owns the handle of a non-blocking UCX operation: a send, flush, receive or close.
class UcxRequest {
 public:
  UcxRequest() = default;
  UcxRequest(const UcxRequest&) = delete;
  UcxRequest& operator=(const UcxRequest&) = delete;
  ~UcxRequest() { start(nullptr); }

  // Takes the result of a `ucp_*_nbx` call, and frees the previous request.
  void start(ucs_status_ptr_t handle) {
    if (UCS_PTR_IS_PTR(handle_)) Ucx::get().ucp_request_free(handle_);
    handle_ = handle;
  }
  ucs_status_t status() const {
    return UCS_PTR_IS_PTR(handle_) ? Ucx::get().ucp_request_check_status(handle_)
                                   : UCS_PTR_STATUS(handle_);
  }
  // Throws `peer_lost` if the operation has failed.
  bool is_done() const {
    const ucs_status_t now = status();
    if (now < 0) fail(ErrorCode::peer_lost, "UCX: {}", Ucx::get().ucs_status_string(now));
    return now == UCS_OK;
  }

 private:
  ucs_status_ptr_t handle_ = nullptr;
};

class UcxTransport final : public RemoteTransport {
 public:
  explicit UcxTransport(ConnectionScope scope) : scope_(std::move(scope)) {}

  ~UcxTransport() override {
    if (worker_ == nullptr) return;
    progress_thread_ = {};
    ucp_request_param_t force{};
    force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    force.flags = UCP_EP_CLOSE_FLAG_FORCE;
    const Deadline deadline = Clock::now() + 1s;
    for (auto& [peer, pair] : pairs_) {
      UcxRequest closing;
      // A forced close could lose our last bytes, so use it only if a transfer was abandoned.
      const bool is_stuck =
          pair.outgoing_bytes > 0 || pair.receive_request.status() == UCS_INPROGRESS;
      if (pair.endpoint != nullptr)
        closing.start(ucx_.ucp_ep_close_nbx(pair.endpoint, is_stuck ? &force : &kNoParams));
      while (closing.status() == UCS_INPROGRESS && Clock::now() < deadline) progress();
      pair.send_request.start(nullptr);
      pair.receive_request.start(nullptr);
    }
    ucx_.ucp_worker_destroy(worker_);
  }

  bool reaches(int /*peer*/) const override { return true; }

  // Returns 0 until the message has been sent and flushed, and then its size. Meanwhile the caller
  // keeps offering the same bytes.
  size_t send(int peer, Bytes head, Bytes body) override {
    const std::lock_guard lock(mutex_);
    Pair* pair = connected_pair(peer);
    if (pair == nullptr) return 0;
    if (pair->outgoing_bytes == 0) {
      pair->send_request.is_done();  // Throws if the previous send failed.
      start_sending(*pair, head, body);
    }
    progress();
    // A completed send may still be buffered in this process, which may exit next. So flush it.
    if (pair->send_request.status() == UCS_OK && !std::exchange(pair->flushing, true))
      pair->send_request.start(ucx_.ucp_ep_flush_nbx(pair->endpoint, &kNoParams));
    // A failure is reported by the next send: the peer may have received this one, then closed.
    if (pair->send_request.status() == UCS_INPROGRESS) return zero_unless_lost(*pair);
    pair->flushing = false;
    background_after_ = {};
    return std::exchange(pair->outgoing_bytes, 0);
  }

  size_t receive(int peer, void* data, size_t size) override {
    const std::lock_guard lock(mutex_);
    Pair* pair = connected_pair(peer);
    if (pair == nullptr) return 0;
    if (pair->consumed_bytes == pair->incoming_bytes || !pair->receive_request.is_done())
      progress();
    if (pair->consumed_bytes == pair->incoming_bytes) start_receiving(*pair);
    if (pair->consumed_bytes == pair->incoming_bytes || !pair->receive_request.is_done())
      return zero_unless_lost(*pair);
    size = std::min(size, pair->incoming_bytes - pair->consumed_bytes);
    std::memcpy(data, pair->receive_buffer.data() + pair->consumed_bytes, size);
    pair->consumed_bytes += size;
    background_after_ = {};
    return size;
  }

  Wakeup arm(int peer, bool /*sending*/) override {
    const std::lock_guard lock(mutex_);
    // The caller is about to sleep on the worker's events. The progress thread would consume them.
    background_after_ = Clock::now() + 20ms;
    const auto found = pairs_.find(peer);
    if (found == pairs_.end() || found->second.endpoint == nullptr) return {};
    Pair* pair = &found->second;
    pair->oob_socket.receive();
    if (!pair->oob_socket.is_open() && !pair->oob_closed_at) pair->oob_closed_at = Clock::now();
    progress();
    return {ucx_.ucp_worker_arm(worker_) == UCS_OK ? event_fd_ : -1, POLLIN};
  }

  bool has_stream(int peer) override {
    const std::lock_guard lock(mutex_);
    const auto found = pairs_.find(peer);
    return found != pairs_.end() && found->second.address_sent;
  }

 private:
  static constexpr ucp_request_param_t kNoParams{};

  struct Pair {
    Pair(const ConnectionScope& scope, int peer) : pending(scope.pending_connection(peer, 0)) {}

    PendingConnection pending;
    FramedSocket oob_socket;
    bool address_sent = false;
    std::optional<Deadline> oob_closed_at;
    ucp_ep_h endpoint = nullptr;
    ucp_tag_t own_tag = random_word();
    ucp_tag_t peer_tag = 0;

    std::vector<char> send_buffer;
    UcxRequest send_request;
    size_t outgoing_bytes = 0;  // The size of the message in flight, or 0.
    bool flushing = false;      // Whether `send_request` is the flush that follows the send.

    std::vector<char> receive_buffer;
    UcxRequest receive_request;
    size_t incoming_bytes = 0;  // The size of the current message.
    size_t consumed_bytes = 0;  // How much of it the caller has read.
  };

  void progress() {
    while (ucx_.ucp_worker_progress(worker_) != 0) {
    }
  }

  // The progress thread. A peer's send can need replies from this worker after this rank's own call
  // has returned. The interval is 1 ms after traffic, and grows to 50 ms when idle.
  void progress_loop(const std::stop_token& stop) {
    std::mutex sleep_mutex;
    std::unique_lock sleep_lock(sleep_mutex);
    std::condition_variable_any stop_signal;
    for (auto pause = 1ms;
         !stop_signal.wait_for(sleep_lock, stop, pause, [&] { return stop.stop_requested(); });) {
      const std::unique_lock lock(mutex_, std::try_to_lock);
      pause = std::min(pause + 1ms, 50ms);
      if (!lock || background_after_ == Deadline()) pause = 1ms;
      if (!lock || Clock::now() < background_after_) continue;
      progress();
      background_after_ = Clock::now();
    }
  }

  static size_t zero_unless_lost(const Pair& pair) {
    if (pair.oob_closed_at && Clock::now() > *pair.oob_closed_at + kUcxDrainTime)
      fail_broken_stream(0);
    return 0;
  }

  void start_worker() {
    const BlockedSignals blocked;  // For the progress thread, and for UCX's own.
    ucp_worker_params_t params{};
    params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucx_.check(ucx_.ucp_worker_create(ucx_.context, &params, &worker_), "make a worker");
    ucx_.check(ucx_.ucp_worker_get_efd(worker_, &event_fd_), "wait for events");
    ucp_address_t* address = nullptr;
    size_t length = 0;
    ucx_.check(ucx_.ucp_worker_get_address(worker_, &address, &length), "tell its address");
    address_.assign(reinterpret_cast<const char*>(address), length);
    ucx_.ucp_worker_release_address(worker_, address);
    progress_thread_ = std::jthread([this](const std::stop_token& stop) {
      pthread_setname_np(pthread_self(), "tutti-ucx");
      progress_loop(stop);
    });
  }

  // Advances the set-up of the pair without blocking. Null until its UCX endpoint exists.
  Pair* connected_pair(int peer) {
    Pair& pair = pairs_.try_emplace(peer, scope_, peer).first->second;
    if (pair.endpoint != nullptr) return &pair;
    if (worker_ == nullptr) start_worker();
    progress();  // This peer may be waiting for another, whose send needs our reply.
    if (!pair.address_sent) {
      pair.oob_socket = FramedSocket(pair.pending.advance(), kMaxUcxAddressFrame);
      if (!pair.oob_socket.is_open()) return nullptr;
      pair.oob_socket.send(encode(pair.own_tag, address_));
      pair.address_sent = true;
    }
    const auto frame = pair.oob_socket.flush() ? pair.oob_socket.receive() : std::nullopt;
    if (!pair.oob_socket.is_open()) fail_broken_stream(0);
    if (!frame) return nullptr;

    Reader reader(*frame);
    pair.peer_tag = reader.read<ucp_tag_t>();
    const auto address = reader.read<std::string>();
    ucp_ep_params_t params{};
    params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    params.address = reinterpret_cast<const ucp_address_t*>(address.data());
    params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    params.err_handler.cb = [](void*, ucp_ep_h, ucs_status_t) {};  // Requests report the error.
    // The peer may have died since it sent its address. The monitor finds the cause.
    if (const ucs_status_t status = ucx_.ucp_ep_create(worker_, &params, &pair.endpoint))
      fail(ErrorCode::peer_lost, "UCX cannot reach it: {}", ucx_.ucs_status_string(status));
    return &pair;
  }

  void start_sending(Pair& pair, Bytes head, Bytes body) {
    pair.outgoing_bytes = std::min(head.size + body.size, kMaxUcxMessage);
    if (pair.send_buffer.size() < pair.outgoing_bytes) pair.send_buffer.resize(pair.outgoing_bytes);
    const size_t from_head = std::min(head.size, pair.outgoing_bytes);
    std::copy_n(
        static_cast<const char*>(body.data), pair.outgoing_bytes - from_head,
        std::copy_n(static_cast<const char*>(head.data), from_head, pair.send_buffer.data()));
    pair.send_request.start(ucx_.ucp_tag_send_nbx(pair.endpoint, pair.send_buffer.data(),
                                                  pair.outgoing_bytes, pair.peer_tag, &kNoParams));
  }

  void start_receiving(Pair& pair) {
    ucp_tag_recv_info_t info{};
    ucp_tag_message_h message =
        ucx_.ucp_tag_probe_nb(worker_, pair.own_tag, ~ucp_tag_t{0}, 1, &info);
    if (message == nullptr) return;
    // A longer message fails its receive as truncated.
    pair.incoming_bytes = std::min(info.length, kMaxUcxMessage);
    pair.consumed_bytes = 0;
    if (pair.receive_buffer.size() < pair.incoming_bytes)
      pair.receive_buffer.resize(pair.incoming_bytes);
    pair.receive_request.start(ucx_.ucp_tag_msg_recv_nbx(worker_, pair.receive_buffer.data(),
                                                         pair.incoming_bytes, message, &kNoParams));
  }

  const Ucx& ucx_ = Ucx::get();
  ConnectionScope scope_;
  ucp_worker_h worker_ = nullptr;
  int event_fd_ = -1;
  std::string address_;
  std::map<int, Pair> pairs_;
  std::mutex mutex_;             // Serialises the caller and the progress thread on the worker.
  Deadline background_after_{};  // The progress thread idles until then. Zero after traffic.
  std::jthread progress_thread_;
};

}  // namespace

std::string why_no_ucx() {
  try {
    Ucx::get();
    return {};
  } catch (const Error& error) {
    return message_of(error);
  }
}

std::unique_ptr<RemoteTransport> make_ucx_transport(ConnectionScope scope) {
  return std::make_unique<UcxTransport>(std::move(scope));
}

}  // namespace tutti
