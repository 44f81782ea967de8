#include "transport/sockets/connector.h"

#include <algorithm>

#include "core/error.h"
#include "transport/sockets/keepalive.h"

namespace tutti {
namespace {

// Time for an answer on a path that works and loses nothing. Attempts start this far apart.
constexpr milliseconds kAnswerTime = 250ms;
// An attempt gets this long to connect, even after the silence limit: time for a second SYN.
constexpr auto kMinConnectTime = 2s;
constexpr auto kRoundDelay = 100ms;  // Between two rounds over the paths.

std::vector<Path> plain_paths(const std::vector<Address>& addresses) {
  std::vector<Path> paths;
  paths.reserve(addresses.size());
  for (const Address& address : addresses) paths.push_back({address});
  return paths;
}

}  // namespace

Connector::Connector(const std::vector<Address>& addresses, const Key& key, std::string identity)
    : Connector(plain_paths(addresses), key, std::move(identity), 0ms) {}

// After a refusal that may mean a death, all other paths start at once, to settle it quickly.
bool Connector::should_try_another() const {
  return tried_ < paths_.size() &&
         std::all_of(attempts_.begin(), attempts_.end(), [&](const Attempt& attempt) {
           const PathTimeouts& timeouts = paths_[attempt.path].timeouts;
           if (attempt.connected) return now_ - *attempt.connected >= timeouts.handshake;
           return proven_path_refused_ ||
                  now_ - attempt.started >= std::min(timeouts.connect, kAnswerTime);
         });
}

void Connector::start_attempt() {
  const size_t path = tried_++;
  try {
    Descriptor socket = start_connecting(paths_[path].remote, paths_[path].source);
    keep_alive(socket, silence_);
    attempts_.push_back({{std::move(socket), key_, identity_}, path, now_});
  } catch (const Error& error) {
    if (error.code() == ErrorCode::system) --tried_;  // The caller may try again.
    record_failure(path, error);
  }
}

void Connector::record_failure(size_t path, const Error& error) {
  if (error.code() == ErrorCode::system) throw Error(error);
  if (error.code() == ErrorCode::mismatch) failure_ = error.code();
  const auto* broken = dynamic_cast<const BrokenStream*>(&error);
  if (error.code() == ErrorCode::mismatch ||
      (broken != nullptr && broken->number == ECONNREFUSED)) {
    ++refusals_;
    proven_path_refused_ |= paths_[path].is_proven;
  }
  reasons_[path] = message_of(error);
}

std::string Connector::why_failed(size_t path) const {
  return reasons_[path].empty() ? "no answer" : reasons_[path];
}

// Whether a connected attempt must leave its handshake alone, since a better one may still win.
bool Connector::must_hold(Attempt& attempt) {
  bool is_better_connected = false;
  for (auto better = attempts_.begin(); &*better != &attempt; ++better) {
    const PathTimeouts& timeouts = paths_[better->path].timeouts;
    if (better->connected ? now_ - *better->connected < timeouts.handshake
                          : now_ - better->started < timeouts.connect)
      return true;
    is_better_connected |= better->connected.has_value();
  }
  if (!is_better_connected || !attempt.has_sent_hello) return false;
  // A server that was stopped answers all its callers at once, in any order.
  if (!attempt.answered && poll_for(attempt.connection.socket(), POLLIN, 0us))
    attempt.answered = now_;
  return !attempt.answered || now_ - *attempt.answered < kAnswerTime;
}

// Returns whether its handshake has finished.
bool Connector::advance_attempt(Attempt& attempt) {
  if (!attempt.connected) {
    if (!has_connected(attempt.connection.socket())) return false;
    attempt.connected = now_;
  }
  attempt.is_held = must_hold(attempt);
  if (attempt.is_held) return false;
  attempt.has_sent_hello = true;
  return attempt.connection.tls().handshake();
}

Connection Connector::advance_attempts() {
  do {
    if (should_try_another()) start_attempt();
    // Stop at the first handshake to finish. The other attempts never send their last handshake
    // message, so the server accepts only this connection.
    for (auto attempt = attempts_.begin(); attempt != attempts_.end();) {
      try {
        if (advance_attempt(*attempt)) {
          connected_index_ = attempt->path;
          Connection connection = std::move(attempt->connection);
          attempts_.clear();
          return connection;
        }
        ++attempt;
      } catch (const Error& error) {
        record_failure(attempt->path, error);
        attempt = attempts_.erase(attempt);
      }
    }
  } while (should_try_another());
  return {};
}

bool Connector::has_reached_host() const {
  return std::any_of(attempts_.begin(), attempts_.end(), [&](const Attempt& attempt) {
    return attempt.connected && !is_silent(attempt);
  });
}

bool Connector::is_silent(const Attempt& attempt) const {
  if (!attempt.connected) return now_ - attempt.started >= kMinConnectTime;
  return time_unanswered(attempt.connection.socket()) >= silence_limit(silence_);
}

// An attempt whose host answers is kept, since it may be waiting for a stopped process.
void Connector::drop_silent_attempts() {
  attempts_.remove_if([&](const Attempt& attempt) {
    if (!is_silent(attempt)) return false;
    record_failure(attempt.path, BrokenStream(ETIMEDOUT));
    return true;
  });
}

// A firewall may refuse on one NIC alone. So a refusal shows that nothing listens only if it comes
// from the server's host, and no other path gets through.
bool Connector::is_server_gone() const {
  if (refusals_ == paths_.size()) return true;
  return proven_path_refused_ && tried_ == paths_.size() &&
         std::all_of(attempts_.begin(), attempts_.end(), [&](const Attempt& attempt) {
           const Path& path = paths_[attempt.path];
           const milliseconds wait = path.is_proven ? path.timeouts.connect : 0ms;
           return !attempt.connected && now_ - attempt.started >= std::max(wait, kAnswerTime);
         });
}

void Connector::fail_or_retry() {
  const bool is_overdue = now_ >= silence_;
  if (silence_ > 0ms && is_overdue) drop_silent_attempts();
  const bool is_round_over = attempts_.empty() && tried_ == paths_.size();
  if (is_server_gone() || (is_round_over && is_overdue)) {
    std::string lines;
    for (size_t path = 0; path < paths_.size(); ++path) {
      const std::string& own_nic = paths_[path].own_nic;
      lines += fmt::format("\n  {}{}   {}", paths_[path].remote.describe(),
                           own_nic.empty() ? "" : ", from " + own_nic, why_failed(path));
    }
    throw Error(failure_, lines);
  }
  if (is_round_over) retry_at_ = Clock::now() + kRoundDelay;
}

Connection Connector::advance() {
  now_ = clock_.elapsed();
  if (retry_at_) {
    if (Clock::now() < *retry_at_) return {};
    retry_at_.reset();
    tried_ = refusals_ = 0;
    reasons_.assign(paths_.size(), {});
  }
  Connection connection = advance_attempts();
  if (!connection) fail_or_retry();
  return connection;
}

void Connector::add_interests(std::vector<pollfd>& interests) const {
  for (const Attempt& attempt : attempts_) {
    if (!attempt.connected)
      interests.push_back({attempt.connection.socket().get(), POLLOUT, 0});
    else if (!attempt.is_held)
      interests.push_back(attempt.connection.handshake_interest());
  }
}

void Connector::sleep(milliseconds time) const {
  std::vector<pollfd> interests;
  add_interests(interests);
  poll_for(interests, std::min(time, 50ms));
}

}  // namespace tutti
