#pragma once

#include <tutti/buffer.h>
#include <tutti/options.h>

#include <cstdint>

namespace tutti::nccl {

// The scalar of a pre-multiplied sum.
struct Factor {
  DataType type;
  const void* on_device = nullptr;  // Read when the call runs. Otherwise `bits` holds it.
  std::uint64_t bits = 0;
};

// What Options::scale can do in the same pass: a finite float from the host.
std::optional<double> as_scale(const Factor& factor);

// Loads the kernel now: later, that could wait for a kernel that waits for this rank.
void prepare_premultiply();
// With no stream, on the host.
void premultiply(ConstBuffer in, void* out, const Factor& factor, StreamView stream);

}  // namespace tutti::nccl
