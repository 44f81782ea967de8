#pragma once

#include <tutti/buffer.h>
#include <tutti/options.h>

#include <cstdint>

namespace tutti::nccl {

// The scalar of a pre-multiplied sum.
struct Factor {
  DataType type;
  const void* on_device = nullptr;  // Read when the call runs. If null, `bits` is the scalar.
  std::uint64_t bits = 0;
};

// The factor as an Options::scale, which needs no extra pass over the data. Returns nullopt unless
// the factor is a finite floating-point value on the host.
std::optional<double> as_scale(const Factor& factor);

// Loads the kernel early. A lazy load waits for running kernels, and would deadlock if one of them
// were waiting for this rank.
void prepare_premultiply();
// out = in * factor. Runs on the host if `stream` is not set.
void premultiply(ConstBuffer in, void* out, const Factor& factor, StreamView stream);

}  // namespace tutti::nccl
