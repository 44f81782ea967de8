#pragma once

// Options: the settings of one call, such as its reduction and its stream.

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

#include <tutti/types.h>

struct CUstream_st;  // What cudaStream_t points to; this header needs none of CUDA's.

namespace tutti {

/// A borrowed CUDA stream. An unset view means no stream, whereas 0 is CUDA's default stream.
class StreamView {
 public:
  constexpr StreamView() noexcept = default;
  constexpr StreamView(CUstream_st* stream) noexcept : stream_(stream), set_(true) {}

  constexpr bool is_set() const noexcept { return set_; }
  constexpr CUstream_st* get() const noexcept { return stream_; }

 private:
  CUstream_st* stream_ = nullptr;
  bool set_ = false;
};

/// A reduction of your own: `total[i] = f(total[i], next[i])` for `count` elements. It is applied
/// in rank order, to any part of a buffer, on any thread.
using ReduceFunction = std::function<void(void* total, const void* next, std::size_t count)>;

/// What floating-point data becomes on slow links: 16 bits a value, or 8 bits and a scale for each
/// 32 values.
enum class Compression : std::uint8_t { none, bf16, int8 };

TUTTI_API const char* name(Compression compression) noexcept;

/// The last argument of every collective.
struct Options {
  Op op = Op::sum;
  /// Multiplies this rank's input before a floating-point reduction, like NCCL's PreMulSum.
  std::optional<double> scale{};
  /// Device buffers: order the call on this stream and return at once.
  StreamView stream{};
  /// Return at once although there is no stream; the `Work` tells when the call is done.
  bool async = false;
  /// The longest wait for another rank. Zero takes the communicator's.
  std::chrono::milliseconds timeout{0};
  /// Matches a send with a receive. Collectives ignore it.
  int tag = 0;
  /// Host buffers: reduce with this in place of `op`.
  ReduceFunction function{};
  /// For `async` sends and receives on the host, which nobody may ever wait for. Until
  /// `Work::set_timeout` they have no deadline, and a peer that leaves is no error. Closing the
  /// communicator cancels the receives that have no match, and starts the timeout of the rest.
  bool defer_timeout = false;
  /// Tells apart element types that travel as the same `DataType`. Ranks that differ in it get a
  /// `mismatch`. Sends and receives on a device ignore it.
  std::uint16_t subtype = 0;
  /// For the sum and average of allreduce and reduce-scatter, and for allgather and broadcast. All
  /// ranks get the same rounded values, the sender too. Where it would not pay, data stays exact.
  Compression compression = Compression::none;
};

}  // namespace tutti
