#pragma once

// Checks of the norm, of dynamic counts and of compression, which any route must pass. Each is
// collective, and compares every byte that it uses of the arena, guards included.

#include "tests/support/model_reference.h"
#include "tests/support/scenario.h"

namespace tutti::test {

// Lays buffers out in an arena, each behind a guard, and keeps the bytes that they should hold.
class Placement {
 public:
  // With `misaligned`, buffers are aligned for their elements alone.
  Placement(Arena& arena, bool misaligned) : arena_(arena), misaligned_(misaligned) {}

  Buffer add(DataType type, size_t count);
  Buffer add(DataType type, const Values& values);
  std::byte* image_of(const Buffer& buffer) const { return arena_.image + offset_of(buffer); }
  Values values_of(const Buffer& buffer) const {
    return load_values(buffer.type(), image_of(buffer), buffer.count());
  }

  void upload(bool late = false);
  // Fails the test if anything has changed but the `written` buffers.
  void download(const std::vector<Buffer>& written);

 private:
  size_t offset_of(const Buffer& buffer) const {
    return static_cast<std::byte*>(buffer.data()) - arena_.data;
  }

  Arena& arena_;
  bool misaligned_;
  size_t used_ = 0;
  std::vector<std::byte> before_;
};

// Makes a call that the test has described. The default makes it once, and waits for its Work.
using Caller = std::function<void(const std::function<Work()>& call)>;
void call_once(const std::function<Work()>& call);

struct NormCase {
  DataType type = DataType::bf16;
  size_t rows = 1;
  size_t row_length = 1;
  bool in_place = false;
  bool misaligned = false;  // On odd ranks.
  bool exact_sums = false;  // Whatever their order.
  bool async = false;
  uint64_t seed = 0;
};
void check_norm(Communicator& comm, Arena& arena, const NormCase& test,
                const Caller& caller = call_once);

struct DynamicCase {
  DataType type = DataType::bf16;
  size_t max_count = 0;  // For a pair of ranks.
  size_t multiple = 1;   // Of which all counts are one.
  // Of both buffers. If 0, each rank's have a different room to spare, and some have none.
  size_t capacity = 0;
  bool misaligned = false;  // On odd ranks.
  bool async = false;
  uint64_t seed = 0;
};
void check_dynamic(Communicator& comm, Arena& arena, const DynamicCase& test,
                   const Caller& caller = call_once);

// What a layout does with a compressed call.
enum class Compresses : uint8_t {
  nothing,
  each_rank,  // The result is defined to the bit.
  each_host,  // It is held to the error bound.
};
// Uses the scenario's form, type, op, count, root, seed and flags, but not `exact_values`.
void check_compressed(Communicator& comm, Arena& arena, const Scenario& scenario,
                      Compression format, Compresses compresses, const Caller& caller = call_once);

}  // namespace tutti::test
