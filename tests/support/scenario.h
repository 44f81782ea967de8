#pragma once

#include <random>

#include "tests/support/arena.h"

namespace tutti::test {

enum class Form {
  allreduce,
  broadcast,
  reduce,
  allgather,
  reduce_scatter,
  gather,
  scatter,
  alltoall
};
inline constexpr std::array kForms{Form::allreduce, Form::broadcast,      Form::reduce,
                                   Form::allgather, Form::reduce_scatter, Form::gather,
                                   Form::scatter,   Form::alltoall};

// One collective call, the same on every rank.
struct Scenario {
  Form form = Form::allreduce;
  DataType type = DataType::f32;
  Op op = Op::sum;
  size_t count = 0;  // Of a part. With `uneven`, the upper limit.
  int root = 0;
  bool in_place = false;
  bool uneven = false;
  bool misaligned = false;  // Differently on each rank.
  bool scaled = false;      // By a different factor on each rank, and not at all on some.
  bool exact_values = false;
  bool async = false;
  uint64_t seed = 0;
  milliseconds timeout{};

  // No buffer of the scenario is larger than `max_bytes`.
  static Scenario random(std::mt19937_64& random, int ranks, size_t max_bytes, bool exact_values);
};

// Makes the call, and compares the whole arena with the reference: the output, the input, and the
// guard bytes around them. Returns whether they match.
bool check(Communicator& comm, Arena& arena, const Scenario& scenario);

}  // namespace tutti::test
