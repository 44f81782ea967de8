#include "transport/sockets/connector.h"

#include <algorithm>
#include <system_error>

#include "core/error.h"

namespace tutti {
namespace {
// How long an address has to itself: to accept the connection, and then to answer on it.
constexpr auto kTimeToAccept = 250ms;
constexpr auto kTimeToAnswer = 2s;
constexpr auto kPause = 100ms;  // Between two rounds over the addresses.
}  // namespace

bool Connector::should_try_another() const {
  return tried_ < addresses_.size() &&
         std::all_of(attempts_.begin(), attempts_.end(), [](const Attempt& attempt) {
           return Clock::now() - attempt.since >
                  (attempt.is_connecting() ? kTimeToAccept : kTimeToAnswer);
         });
}

void Connector::note_failure(size_t address, const Error& error) {
  if (error.code() == ErrorCode::system) throw Error(error);
  if (error.code() == ErrorCode::mismatch) failure_ = error.code();
  const auto* broken = dynamic_cast<const BrokenStream*>(&error);
  if (error.code() == ErrorCode::mismatch ||
      (broken != nullptr && broken->number == ECONNREFUSED)) {
    ++refusals_;
    is_gone_ |= address < proven_ || refusals_ == addresses_.size();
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
        note_failure(tried_, error);
      }
      ++tried_;
    }
    // One at a time, so that only the winner sends its last word, and is the one let in.
    for (auto attempt = attempts_.begin(); attempt != attempts_.end();) {
      try {
        if (attempt->connection.tls().shake_hands()) {
          winner_ = attempt->address;
          Connection won = std::move(attempt->connection);
          attempts_.clear();
          return won;
        }
        ++attempt;
      } catch (const Error& error) {
        note_failure(attempt->address, error);
        attempt = attempts_.erase(attempt);
      }
    }
  } while (should_try_another());
  return {};
}

void Connector::give_up_or_start_over() {
  const bool is_overdue = clock_.look() >= patience_;
  // An attempt that has been accepted may wait for a stopped process, whose host is not silent.
  if (patience_ > 0ms && is_overdue && tried_ == addresses_.size()) {
    attempts_.remove_if([&](const Attempt& attempt) {
      if (!attempt.is_connecting() || Clock::now() - attempt.since < kTimeToAnswer) return false;
      note_failure(attempt.address, BrokenStream(ETIMEDOUT));
      return true;
    });
  }
  if (is_gone_ || (attempts_.empty() && is_overdue)) throw Error(failure_, reasons_);
  if (attempts_.empty()) start_over_at_ = Clock::now() + kPause;
}

Connection Connector::advance() {
  clock_.look();
  if (start_over_at_) {
    if (Clock::now() < *start_over_at_) return {};
    start_over_at_.reset();
    tried_ = refusals_ = 0;
    reasons_.clear();
  }
  Connection connection = advance_attempts();
  if (!connection) give_up_or_start_over();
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
