#include "transport/sockets/dial.h"

#include <algorithm>
#include <system_error>

#include "core/error.h"

namespace tutti {
namespace {
// How long an address has to itself: to accept the connection, and then to answer on it.
constexpr auto kTimeToAccept = 250ms;
constexpr auto kTimeToAnswer = 2s;
}  // namespace

bool Dial::should_try_another() const {
  return tried_ < addresses_.size() &&
         std::all_of(attempts_.begin(), attempts_.end(), [](const Attempt& attempt) {
           return Clock::now() - attempt.since >
                  (attempt.connection.tls().wants_to_write() ? kTimeToAccept : kTimeToAnswer);
         });
}

void Dial::note_failure(size_t address, const Error& error) {
  if (error.code() == ErrorCode::system) throw Error(error);
  if (error.code() == ErrorCode::mismatch) failure_ = error.code();
  for (const int unanswered : {ETIMEDOUT, EHOSTUNREACH, ENETUNREACH, EHOSTDOWN, ENETDOWN})
    refused_ &= message_of(error) != std::generic_category().message(unanswered);
  reasons_ += fmt::format("\n  {}   {}", addresses_[address].describe(), message_of(error));
}

Connection Dial::advance() {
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
  if (attempts_.empty()) throw Error(failure_, reasons_);
  return {};
}

void Dial::sleep(milliseconds time) const {
  std::vector<pollfd> interests;
  for (const Attempt& attempt : attempts_)
    interests.push_back(attempt.connection.handshake_interest());
  poll_for(interests, std::min(time, 50ms));
}

}  // namespace tutti
