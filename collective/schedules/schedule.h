#pragma once

// A collective algorithm as data: the sends, receives and reductions of one rank. algorithms.h
// builds schedules, and executor.h runs them.

#include <span>
#include <vector>

#include "collective/shape.h"

namespace tutti {

// One message to or from `peer`. A `reduce` step receives, and reduces the data into `range`.
struct Step {
  enum class Kind : uint8_t { send, receive, reduce };
  Kind kind;
  bool is_final;  // A reduce after which the range holds every rank's contribution.
  int peer;
  Range range;
  // The size of the data of which this message is a chunk. The receiver checks that both agree.
  size_t total_bytes;
  // No earlier step has written the range, so it is read from the input buffer. That saves copying
  // the input to the work buffer first.
  bool from_input = false;
};

// What one rank does, in rounds. The steps of a round run concurrently, and messages between two
// ranks keep their order. Sends read what the buffer held before the round. Consecutive reduce
// steps on one range form a single reduction, with the rank's own data, in rank order.
class Schedule {
 public:
  void clear() {
    steps_.clear();
    starts_.clear();
    writes_ = written_ = false;
  }

  // Starts a round, unless the current one is still empty.
  Schedule& round() {
    if (starts_.empty() || starts_.back() < steps_.size()) starts_.push_back(steps_.size());
    written_ = writes_;
    return *this;
  }
  // A step on an empty range is dropped, on both ends. `from_input` is implied until a round has
  // written to the buffer.
  Schedule& send(int peer, Range range, bool from_input = false) {
    return add_unless_empty({Step::Kind::send, false, peer, range, range.size, from_input});
  }
  Schedule& receive(int peer, Range range) {
    return add_unless_empty({Step::Kind::receive, false, peer, range, range.size});
  }
  Schedule& receive_and_reduce(int peer, Range range, bool is_final, bool from_input = false) {
    return add_unless_empty({Step::Kind::reduce, is_final, peer, range, range.size, from_input});
  }
  Schedule& add(const Step& step) {
    steps_.emplace_back(step).from_input |= !written_;
    writes_ |= step.kind != Step::Kind::send;
    return *this;
  }

  size_t rounds() const { return starts_.size(); }
  std::span<const Step> operator[](size_t round) const {
    const size_t end = round + 1 < rounds() ? starts_[round + 1] : steps_.size();
    return std::span(steps_).subspan(starts_[round], end - starts_[round]);
  }

 private:
  Schedule& add_unless_empty(const Step& step) { return step.range.size > 0 ? add(step) : *this; }

  std::vector<Step> steps_;
  std::vector<size_t> starts_;  // Each round's first step.
  bool writes_ = false;         // Some step so far writes to the buffer.
  bool written_ = false;        // Some step before the current round does.
};

}  // namespace tutti
