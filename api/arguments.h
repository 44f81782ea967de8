#pragma once

// Checks on what the user passes. Each throws `invalid_argument`, naming the argument.

#include <optional>

#include <tutti/communicator.h>

#include "collective/plan.h"

namespace tutti {

void check_buffer(const ConstBuffer& buffer, const char* name);
void check_reducible(const ConstBuffer& buffer, Collective collective);
void check_rank(int rank, int size, const char* name);
void check_options(const Options& options, bool may_compress = false);
void check_host_options(const Options& options);

bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes);
// Refuses buffers that overlap. `name` is the list's, and `sorted` is working space.
void check_disjoint(std::span<const BufferRef> buffers, const char* name,
                    std::vector<BufferRef>& sorted);

// Adds the location of another buffer of a call to what is known: all must have the same.
void check_location(std::optional<Location>& known, Location next, const char* name);

// Checks the operation and the scale, and writes them into `call` and `plan`. `terms` is the
// number of inputs over all ranks.
void describe_reduction(const Options& options, uint32_t terms, Call& call, Plan& plan);

// A collective on one input and one output, as the user gave it.
struct Arguments {
  Collective collective;
  ConstBuffer in;
  Buffer out;
  int root = 0;
  const std::vector<size_t>* counts = nullptr;
  const std::vector<size_t>* out_counts = nullptr;
};

// Turns Arguments into a Call and a Plan, except for where the buffers are.
class CallBuilder {
 public:
  CallBuilder(int rank, int size) : rank_(rank), size_(size) {}

  // `plan` points into this object until the next call.
  void describe(const Arguments& arguments, const Options& options, Call& call, Plan& plan);
  // The same for a batch. Returns where its buffers are, unless all are empty.
  std::optional<Location> describe_batch(std::span<const Buffer> buffers, const Options& options,
                                         Call& call, Plan& plan);

 private:
  void describe_even(const Arguments& arguments, Call& call, Plan& plan) const;
  void describe_uneven(const Arguments& arguments, Call& call, Plan& plan);
  const size_t* to_bounds(const std::vector<size_t>& counts, const char* name, size_t element,
                          Plan& plan, std::vector<size_t>& bounds) const;
  void check_overlap(const Arguments& arguments, const Plan& plan) const;

  int rank_;
  int size_;
  std::vector<size_t> bounds_;
  std::vector<size_t> out_bounds_;
  std::vector<BufferRef> batch_;
  std::vector<BufferRef> sorted_;
};

}  // namespace tutti
