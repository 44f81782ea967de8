// A pair's stream as UCX's tagged messages, one in flight in each direction.
//
// The two ranks first meet over the switchboard, so the job's key guards their UCX addresses and
// the random tags that they listen for. That connection stays, to show when the peer is gone.
// Messages leave from and land in buffers of ours: UCX goes on with them after a call has failed.

#include "transport/ucx/ucx_transport.h"

#include <condition_variable>
#include <cstring>

#include "core/hash.h"
#include "core/threads.h"
#include "core/wire.h"
#include "transport/ucx/ucx_library.h"

namespace tutti {
namespace {

constexpr size_t kMaxTagged = 512 * kKiB;
constexpr size_t kMaxIntroduction = 64 * kKiB;
// UCX's messages may arrive after the end of the other connection.
constexpr auto kLastBytesTime = 200ms;

// A send, receive or close that UCX has begun.
class Operation {
 public:
  Operation() = default;
  Operation(const Operation&) = delete;
  Operation& operator=(const Operation&) = delete;
  ~Operation() { start(nullptr); }

  void start(ucs_status_ptr_t handle) {
    if (UCS_PTR_IS_PTR(handle_)) Ucx::get().ucp_request_free(handle_);
    handle_ = handle;
  }
  ucs_status_t status() const {
    return UCS_PTR_IS_PTR(handle_) ? Ucx::get().ucp_request_check_status(handle_)
                                   : UCS_PTR_STATUS(handle_);
  }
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
    sweeper_ = {};
    ucp_request_param_t at_once{};
    at_once.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
    at_once.flags = UCP_EP_CLOSE_FLAG_FORCE;
    const Deadline deadline = Clock::now() + 1s;
    for (auto& [peer, pair] : pairs_) {
      Operation closing;
      // Force could lose our last bytes, so it is only for a call that has failed.
      const bool is_stuck = pair.in_flight > 0 || pair.receiving.status() == UCS_INPROGRESS;
      if (pair.endpoint != nullptr)
        closing.start(ucx_.ucp_ep_close_nbx(pair.endpoint, is_stuck ? &at_once : &kPlain));
      while (closing.status() == UCS_INPROGRESS && Clock::now() < deadline) progress();
      pair.sending.start(nullptr);
      pair.receiving.start(nullptr);
    }
    ucx_.ucp_worker_destroy(worker_);
  }

  bool reaches(int /*peer*/) const override { return true; }

  size_t send(int peer, Bytes head, Bytes body) override {
    const std::lock_guard lock(mutex_);
    Pair* pair = linked(peer);
    if (pair == nullptr) return 0;
    if (pair->in_flight == 0) {
      pair->sending.is_done();  // Throws if the last one failed.
      start_sending(*pair, head, body);
    }
    progress();
    // A send that is done may still be in this process, which may be about to exit.
    if (pair->sending.status() == UCS_OK && !std::exchange(pair->flushing, true))
      pair->sending.start(ucx_.ucp_ep_flush_nbx(pair->endpoint, &kPlain));
    // A failure shows at the next send: the peer may have taken this one, and then closed.
    if (pair->sending.status() == UCS_INPROGRESS) return nothing_unless_lost(*pair);
    pair->flushing = false;
    sweep_after_ = {};
    return std::exchange(pair->in_flight, 0);
  }

  size_t receive(int peer, void* data, size_t size) override {
    const std::lock_guard lock(mutex_);
    Pair* pair = linked(peer);
    if (pair == nullptr) return 0;
    if (pair->taken == pair->arriving || !pair->receiving.is_done()) progress();
    if (pair->taken == pair->arriving) start_receiving(*pair);
    if (pair->taken == pair->arriving || !pair->receiving.is_done())
      return nothing_unless_lost(*pair);
    size = std::min(size, pair->arriving - pair->taken);
    std::memcpy(data, pair->landing.data() + pair->taken, size);
    pair->taken += size;
    sweep_after_ = {};
    return size;
  }

  Wakeup arm(int peer, bool /*sending*/) override {
    const std::lock_guard lock(mutex_);
    sweep_after_ = Clock::now() + 20ms;  // The caller is about to sleep on the worker's events.
    const auto found = pairs_.find(peer);
    if (found == pairs_.end() || found->second.endpoint == nullptr) return {};
    Pair* pair = &found->second;
    pair->lifeline.receive();
    if (!pair->lifeline.is_open() && !pair->gone) pair->gone = Clock::now();
    progress();
    return {ucx_.ucp_worker_arm(worker_) == UCS_OK ? events_ : -1, POLLIN};
  }

  bool has_stream(int peer) override {
    const std::lock_guard lock(mutex_);
    const auto found = pairs_.find(peer);
    return found != pairs_.end() && found->second.introduced;
  }

 private:
  static constexpr ucp_request_param_t kPlain{};

  struct Pair {
    Pair(const ConnectionScope& scope, int peer) : link(scope.link(peer, 0)) {}

    PendingConnection link;
    FramedSocket lifeline;
    bool introduced = false;
    std::optional<Deadline> gone;
    ucp_ep_h endpoint = nullptr;
    ucp_tag_t own_tag = random_word();
    ucp_tag_t their_tag = 0;

    std::vector<char> leaving;
    Operation sending;
    size_t in_flight = 0;
    bool flushing = false;

    std::vector<char> landing;
    Operation receiving;
    size_t arriving = 0;
    size_t taken = 0;
  };

  void progress() {
    while (ucx_.ucp_worker_progress(worker_) != 0) {
    }
  }

  // A peer's send can need answers from this worker after our own call has returned.
  void sweep(const std::stop_token& stop) {
    std::mutex own;
    std::unique_lock asleep(own);
    std::condition_variable_any never;
    for (auto pause = 1ms;
         !never.wait_for(asleep, stop, pause, [&] { return stop.stop_requested(); });) {
      const std::unique_lock lock(mutex_, std::try_to_lock);
      pause = std::min(pause + 1ms, 50ms);
      if (!lock || sweep_after_ == Deadline()) pause = 1ms;
      if (!lock || Clock::now() < sweep_after_) continue;
      progress();
      sweep_after_ = Clock::now();
    }
  }

  static size_t nothing_unless_lost(const Pair& pair) {
    if (pair.gone && Clock::now() > *pair.gone + kLastBytesTime) fail_broken_stream(0);
    return 0;
  }

  void start_worker() {
    const BlockedSignals blocked;  // For our thread, and for UCX's own.
    ucp_worker_params_t wishes{};
    wishes.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
    wishes.thread_mode = UCS_THREAD_MODE_SERIALIZED;
    ucx_.check(ucx_.ucp_worker_create(ucx_.context, &wishes, &worker_), "make a worker");
    ucx_.check(ucx_.ucp_worker_get_efd(worker_, &events_), "wait for events");
    ucp_address_t* address = nullptr;
    size_t length = 0;
    ucx_.check(ucx_.ucp_worker_get_address(worker_, &address, &length), "tell its address");
    address_.assign(reinterpret_cast<const char*>(address), length);
    ucx_.ucp_worker_release_address(worker_, address);
    sweeper_ = std::jthread([this](const std::stop_token& stop) { sweep(stop); });
  }

  Pair* linked(int peer) {
    Pair& pair = pairs_.try_emplace(peer, scope_, peer).first->second;
    if (pair.endpoint != nullptr) return &pair;
    if (worker_ == nullptr) start_worker();
    progress();  // This peer may be held up by another, whose send awaits our answer.
    if (!pair.introduced) {
      pair.lifeline = FramedSocket(pair.link.advance(), kMaxIntroduction);
      if (!pair.lifeline.is_open()) return nullptr;
      pair.lifeline.send(encode(pair.own_tag, address_));
      pair.introduced = true;
    }
    const auto frame = pair.lifeline.flush() ? pair.lifeline.receive() : std::nullopt;
    if (!pair.lifeline.is_open()) fail_broken_stream(0);
    if (!frame) return nullptr;

    Reader reader(*frame);
    pair.their_tag = reader.read<ucp_tag_t>();
    const auto address = reader.read<std::string>();
    ucp_ep_params_t wishes{};
    wishes.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                        UCP_EP_PARAM_FIELD_ERR_HANDLER;
    wishes.address = reinterpret_cast<const ucp_address_t*>(address.data());
    wishes.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    wishes.err_handler.cb = [](void*, ucp_ep_h, ucs_status_t) {};  // Its requests fail too.
    // The peer may have died since it gave its address, which the monitor will know.
    if (const ucs_status_t made = ucx_.ucp_ep_create(worker_, &wishes, &pair.endpoint))
      fail(ErrorCode::peer_lost, "UCX cannot reach it: {}", ucx_.ucs_status_string(made));
    return &pair;
  }

  void start_sending(Pair& pair, Bytes head, Bytes body) {
    pair.in_flight = std::min(head.size + body.size, kMaxTagged);
    if (pair.leaving.size() < pair.in_flight) pair.leaving.resize(pair.in_flight);
    const size_t lead = std::min(head.size, pair.in_flight);
    std::copy_n(static_cast<const char*>(body.data), pair.in_flight - lead,
                std::copy_n(static_cast<const char*>(head.data), lead, pair.leaving.data()));
    pair.sending.start(ucx_.ucp_tag_send_nbx(pair.endpoint, pair.leaving.data(), pair.in_flight,
                                             pair.their_tag, &kPlain));
  }

  void start_receiving(Pair& pair) {
    ucp_tag_recv_info_t info{};
    ucp_tag_message_h message =
        ucx_.ucp_tag_probe_nb(worker_, pair.own_tag, ~ucp_tag_t{0}, 1, &info);
    if (message == nullptr) return;
    // UCX fails the receive of a longer one.
    pair.arriving = std::min(info.length, kMaxTagged);
    pair.taken = 0;
    if (pair.landing.size() < pair.arriving) pair.landing.resize(pair.arriving);
    pair.receiving.start(
        ucx_.ucp_tag_msg_recv_nbx(worker_, pair.landing.data(), pair.arriving, message, &kPlain));
  }

  const Ucx& ucx_ = Ucx::get();
  ConnectionScope scope_;
  ucp_worker_h worker_ = nullptr;
  int events_ = -1;
  std::string address_;
  std::map<int, Pair> pairs_;
  std::mutex mutex_;
  Deadline sweep_after_{};  // Zero after any traffic.
  std::jthread sweeper_;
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
