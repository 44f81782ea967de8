#pragma once

#include <span>
#include <vector>

#include "collective/shape.h"

namespace tutti {

struct Step {
  enum class Kind : uint8_t { send, receive, reduce };
  Kind kind;
  bool is_final;  // A reduce after which the range holds every rank's contribution.
  int peer;
  Range range;
  size_t total_bytes;  // Both ends must have the same: the size of what the message is a piece of.
  bool from_input =
      false;  // No earlier step has written the range, so the rank's input can be read.
};

// What one rank does, in rounds. The steps of a round run at the same time, and messages between
// two ranks keep their order. Sends read what the buffer held before the round. Reduces that follow
// each other on one range are one fold, with the rank's own, in rank order.
class Schedule {
 public:
  void clear() {
    steps_.clear();
    starts_.clear();
    writes_ = written_ = false;
  }

  Schedule& round() {
    if (starts_.empty() || starts_.back() < steps_.size()) starts_.push_back(steps_.size());
    written_ = writes_;
    return *this;
  }
  // Both ends drop a step on an empty range. `from_input` need only be given once a round has
  // written.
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
  std::vector<size_t> starts_;
  bool writes_ = false;   // Whether any step so far does,
  bool written_ = false;  // and any before this round.
};

}  // namespace tutti
