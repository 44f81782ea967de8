#pragma once

// Where the vector of an allreduce lies in a rank's memory. `for_each(range, visit)` calls
// `visit(span)` for the contiguous parts of a range, in order.

#include <algorithm>

#include "collective/plan.h"

namespace tutti {

struct Span {
  const std::byte* in;
  std::byte* out;  // Null on a rank that gets no result.
  size_t begin;    // In the vector.
  size_t size;
};

// A call's one input and output.
struct OneSpan {
  const Plan& plan;

  template <class Visit>
  void for_each(Range range, Visit visit) const {
    std::byte* out = plan.out != nullptr ? plan.out + range.begin : nullptr;
    visit(Span{plan.in + range.begin, out, range.begin, range.size});
  }
};

// The buffers of a batch, as if they were packed.
class BatchSpans {
 public:
  void assign(std::span<const BufferRef> buffers) {
    buffers_ = buffers;
    ends_.resize(buffers.size());
    for (size_t i = 0, end = 0; i < buffers.size(); ++i) ends_[i] = end += buffers[i].bytes;
  }

  template <class Visit>
  void for_each(Range range, Visit visit) const {
    const size_t end = range.begin + range.size;
    size_t i = std::upper_bound(ends_.begin(), ends_.end(), range.begin) - ends_.begin();
    for (size_t at = range.begin; at < end; at = ends_[i++]) {
      const size_t left = ends_[i] - at;
      std::byte* data = buffers_[i].data + (buffers_[i].bytes - left);
      if (left > 0) visit(Span{data, data, at, std::min(left, end - at)});
    }
  }

 private:
  std::span<const BufferRef> buffers_;
  std::vector<size_t> ends_;
};

}  // namespace tutti
