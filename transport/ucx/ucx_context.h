#pragma once

// UCX's contexts: one for each rail, which all workers of the process on that rail share.

#include "core/types.h"
#include "transport/ucx/ucx_library.h"
#include "transport/ucx/ucx_transport.h"

namespace tutti {

// A message up to this size is sent at once. A longer one waits for its receive, so that UCX never
// holds a copy of it.
inline constexpr size_t kMaxUcxEagerBytes = 32 * kKiB;

// Call before UCX opens descriptors. It throws if few are left, where UCX would abort the process,
// and it keeps them off closed standard streams.
void make_room_for_ucx();

// Made on first use, and kept until the process ends. Thread-safe.
ucp_context_h ucx_context(const UcxConfig& config, int rail);

// Puts the memory into the context's registration cache. False if the NIC refuses it, as it does
// read-only pages.
bool try_register(ucp_context_h context, const void* data, size_t bytes);

// With this type, UCX copies the data through its own buffers and registers none of it. The buffer
// is one `Transport::Bytes`, which must stay valid until the operation ends.
ucp_datatype_t copied_datatype();

}  // namespace tutti
