#include "transport/sockets/connector.h"

#include <algorithm>
#include <system_error>

#include "core/error.h"

namespace tutti {
namespace {
// How long an attempt runs before the next address is tried too: while TCP is still connecting, and
// once the handshake has begun.
constexpr auto kTcpConnectDelay = 250ms;
constexpr auto kHandshakeDelay = 2s;
constexpr auto kRoundDelay = 100ms;  // Between two rounds over the addresses.
}  // namespace

bool Connector::should_try_another() const {
  return tried_ < addresses_.size() &&
         std::all_of(attempts_.begin(), attempts_.end(), [](const Attempt& attempt) {
           return Clock::now() - attempt.since >
                  (attempt.is_connecting() ? kTcpConnectDelay : kHandshakeDelay);
         });
}

void Connector::record_failure(size_t address, const Error& error) {
  if (error.code() == ErrorCode::system) throw Error(error);
  if (error.code() == ErrorCode::mismatch) failure_ = error.code();
  const auto* broken = dynamic_cast<const BrokenStream*>(&error);
  if (error.code() == ErrorCode::mismatch ||
      (broken != nullptr && broken->number == ECONNREFUSED)) {
    ++refusals_;
    peer_is_gone_ |= address < proven_ || refusals_ == addresses_.size();
  }
  reasons_ += fmt::format("\n  {}   {}", addresses_[address].describe(), message_of(error));
}

Connection Connector::advance_attempts() {
  do {
    if (should_try_another()) {
      try {
        attempts_.push_back(
            {{start_connecting(addresses_[tried_]), key_, identity_}, tried_, Clock::now()});
      } catch (const Error& error) {
        record_failure(tried_, error);
      }
      ++tried_;
    }
    // Stop at the first handshake to finish. The other attempts never send their last handshake
    // message, so the server accepts only this connection.
    for (auto attempt = attempts_.begin(); attempt != attempts_.end();) {
      try {
        if (attempt->connection.tls().handshake()) {
          connected_index_ = attempt->address;
          Connection connection = std::move(attempt->connection);
          attempts_.clear();
          return connection;
        }
        ++attempt;
      } catch (const Error& error) {
        record_failure(attempt->address, error);
        attempt = attempts_.erase(attempt);
      }
    }
  } while (should_try_another());
  return {};
}

void Connector::fail_or_retry() {
  const bool is_overdue = clock_.elapsed() >= retry_time_;
  // Time out only the attempts that TCP has not connected. A connected one has reached a live host,
  // and may be waiting for a suspended process.
  if (retry_time_ > 0ms && is_overdue && tried_ == addresses_.size()) {
    attempts_.remove_if([&](const Attempt& attempt) {
      if (!attempt.is_connecting() || Clock::now() - attempt.since < kHandshakeDelay) return false;
      record_failure(attempt.address, BrokenStream(ETIMEDOUT));
      return true;
    });
  }
  if (peer_is_gone_ || (attempts_.empty() && is_overdue)) throw Error(failure_, reasons_);
  if (attempts_.empty()) retry_at_ = Clock::now() + kRoundDelay;
}

Connection Connector::advance() {
  clock_.elapsed();
  if (retry_at_) {
    if (Clock::now() < *retry_at_) return {};
    retry_at_.reset();
    tried_ = refusals_ = 0;
    reasons_.clear();
  }
  Connection connection = advance_attempts();
  if (!connection) fail_or_retry();
  return connection;
}

void Connector::add_interests(std::vector<pollfd>& interests) const {
  for (const Attempt& attempt : attempts_)
    interests.push_back(attempt.connection.handshake_interest());
}

void Connector::sleep(milliseconds time) const {
  std::vector<pollfd> interests;
  add_interests(interests);
  poll_for(interests, std::min(time, 50ms));
}

}  // namespace tutti
