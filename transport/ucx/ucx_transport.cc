// A UcxEndpoint for each peer, on a UcxWorker for each rail in use.

#include "transport/ucx/ucx_transport.h"

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "transport/ucx/background_progress.h"
#include "transport/ucx/ucx_endpoint.h"
#include "transport/ucx/ucx_mutex.h"

namespace tutti {
namespace {

// How long a close waits for its last messages to arrive. Only a stopped peer takes it all.
constexpr auto kUcxFlushTime = 2s;
// How long closed endpoints get to hand their buffers back to UCX. That needs no peer.
constexpr auto kUcxCloseTime = 200ms;

class UcxTransport final : public RemoteTransport,
                           private ZeroCopyTransport,
                           private BackgroundProgress::Client {
 public:
  UcxTransport(ConnectionScope scope, UcxConfig config, int rail)
      : scope_(std::move(scope)), config_(std::move(config)), rail_(rail) {}

  ~UcxTransport() override {
    background_.reset();
    const std::lock_guard lock(mutex_);
    if (!has_posted()) flush();
    close();
  }

  bool reaches(int /*peer*/) const override { return true; }
  ZeroCopyTransport* zero_copy() override { return this; }

  size_t send(int peer, Bytes head, Bytes body) override {
    return move_bytes(peer, [&](UcxEndpoint& endpoint) { return endpoint.send(head, body); });
  }

  size_t receive(int peer, void* data, size_t size) override {
    return move_bytes(peer, [&](UcxEndpoint& endpoint) { return endpoint.receive(data, size); });
  }

  Wakeup arm(int peer, bool /*sending*/) override {
    const std::lock_guard lock(mutex_);
    const auto found = endpoints_.find(peer);
    if (found == endpoints_.end() || !found->second.is_open()) return {};
    found->second.watch_peer();
    return found->second.worker().arm();
  }

  bool has_stream(int peer) override {
    const std::lock_guard lock(mutex_);
    const auto found = endpoints_.find(peer);
    return found != endpoints_.end() && found->second.has_sent_address();
  }

 private:
  struct PostedPiece {
    Piece piece{};
    UcxEndpoint* endpoint = nullptr;
    UcxRequest request;
  };

  bool try_connect(int peer) override {
    const std::lock_guard lock(mutex_);
    return connected(peer) != nullptr;
  }

  bool register_memory(int peer, Bytes bytes) override {
    if (!config_.is_rdma || config_.copies) return !config_.copies;
    const std::lock_guard lock(mutex_);
    return try_register(endpoints_.at(peer).worker().context(), bytes.data, bytes.size);
  }

  Request post(int peer, const Piece& piece) override {
    const std::lock_guard lock(mutex_);
    if (free_requests_.empty()) {
      free_requests_.push_back(static_cast<Request>(posted_.size()));
      posted_.emplace_back();
    }
    const Request request = free_requests_.back();
    free_requests_.pop_back();
    PostedPiece& posted = posted_[request];
    posted.piece = piece;
    posted.endpoint = &endpoints_.at(peer);
    posted.request.reset(posted.endpoint->post(posted.piece));
    return request;
  }

  bool test(Request request) override {
    const std::lock_guard lock(mutex_);
    PostedPiece& posted = posted_[request];
    if (posted.request.is_pending()) progress();
    if (!posted.endpoint->is_done(posted.request)) {
      posted.endpoint->throw_if_lost();
      return false;
    }
    posted.request.reset();
    free_requests_.push_back(request);
    return true;
  }

  bool has_posted() const { return free_requests_.size() < posted_.size(); }

  void cancel() override {
    const std::lock_guard lock(mutex_);
    if (has_posted()) close();
  }

  // UCX cannot take back a send, or a receive that has begun. So this destroys the workers. The
  // endpoints stay, with their sockets: the peers must not take this for the end of the process.
  void close() {
    is_cancelled_ = true;
    spare_descriptor_ = {};
    for (PostedPiece& posted : posted_) posted.request.cancel(posted.endpoint->worker().get());
    for_each_open([](UcxEndpoint& endpoint) { endpoint.start_close(); });
    progress_while(kUcxCloseTime, [&] {
      return std::any_of(endpoints_.begin(), endpoints_.end(),
                         [](const auto& entry) { return entry.second.is_closing(); }) ||
             std::any_of(posted_.begin(), posted_.end(),
                         [](const PostedPiece& one) { return one.request.is_pending(); });
    });
    for (PostedPiece& posted : posted_) posted.request.reset();
    for (auto& [peer, endpoint] : endpoints_) endpoint.finish_close();
    workers_.clear();
    posted_.clear();
    free_requests_.clear();
  }

  void flush() {
    for_each_open([](UcxEndpoint& endpoint) { endpoint.start_flush(); });
    progress_while(kUcxFlushTime, [&] {
      return std::any_of(endpoints_.begin(), endpoints_.end(),
                         [](auto& entry) { return entry.second.is_flushing(); });
    });
  }

  // Posted pieces point into the program's memory, which exit() may be destroying. The thread that
  // posted them progresses the workers anyway.
  bool progress_if_idle() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    return lock && !has_posted() && progress();
  }

  void flush_at_exit() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock && !has_posted()) flush();
  }

  template <class Move>
  size_t move_bytes(int peer, Move move) {
    const std::lock_guard lock(mutex_);
    UcxEndpoint* endpoint = connected(peer);
    if (endpoint == nullptr) return 0;
    if (const size_t moved = move(*endpoint)) return moved;
    progress();
    if (const size_t moved = move(*endpoint)) return moved;
    endpoint->throw_if_lost();
    return 0;
  }

  // Advances the set-up of the connection without blocking. Null until it is ready.
  UcxEndpoint* connected(int peer) {
    if (is_cancelled_) fail(ErrorCode::aborted, "an earlier call has failed");
    UcxEndpoint& endpoint =
        endpoints_.try_emplace(peer, scope_, config_, peer, rail_).first->second;
    if (endpoint.is_connected()) return &endpoint;
    progress();  // This peer may be waiting for another, whose send needs our reply.
    const auto worker_on = [this](int rail) -> UcxWorker& {
      if (!spare_descriptor_) spare_descriptor_ = Descriptor::event();
      UcxWorker& worker = workers_.try_emplace(rail, config_, rail).first->second;
      if (!background_) background_.emplace(static_cast<Client&>(*this));
      return worker;
    };
    return endpoint.try_connect(worker_on) ? &endpoint : nullptr;
  }

  bool progress() {
    bool happened = false;
    for (auto& [rail, worker] : workers_) happened |= worker.progress();
    return happened;
  }

  template <class Condition>
  void progress_while(milliseconds time, Condition condition) {
    for (const Countdown countdown(time); condition() && !countdown.is_over();) {
      if (!progress()) std::this_thread::sleep_for(100us);
    }
  }

  template <class Visit>
  void for_each_open(Visit visit) {
    for (auto& [peer, endpoint] : endpoints_) {
      if (endpoint.is_open()) visit(endpoint);
    }
  }

  ConnectionScope scope_;
  UcxConfig config_;
  int rail_;
  UcxMutex mutex_;                        // Serialises the caller and the background thread.
  std::map<int, UcxWorker> workers_;      // By rail.
  std::map<int, UcxEndpoint> endpoints_;  // By peer.
  std::deque<PostedPiece> posted_;        // Indexed by Request. Its entries never move.
  std::vector<Request> free_requests_;
  bool is_cancelled_ = false;
  Descriptor spare_descriptor_;  // Given up for the close, in which UCX opens one for a moment.
  std::optional<BackgroundProgress> background_;
};

}  // namespace

std::unique_ptr<RemoteTransport> make_ucx_transport(ConnectionScope scope, const UcxConfig& config,
                                                    int rail) {
  return std::make_unique<UcxTransport>(std::move(scope), config, rail);
}

}  // namespace tutti
