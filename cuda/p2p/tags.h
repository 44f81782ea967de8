#pragma once

// The tags of the library's own messages. Each `is_internal_tag`.

#include <climits>
#include <cstdint>

namespace tutti::cuda {

inline constexpr int kHandshakeTag = -1;   // Sets up a P2pConnection.
inline constexpr int kProxyTag = INT_MIN;  // Chunks that the proxy forwards.
inline constexpr int kReplayedProxyTag = INT_MIN + 1;

// What describes a message that NCCL carries. Each kind comes in an order of its own.
inline int envelope_tag(bool is_collective, bool is_replayed) {
  return INT_MIN + 2 + (is_collective ? 1 : 0) + (is_replayed ? 2 : 0);
}

// Between those. It holds 30 bits of the signature, so ranks in different calls do not match.
inline int alltoallv_tag(uint64_t signature) { return -2 - static_cast<int>(signature >> 34); }

}  // namespace tutti::cuda
