#pragma once

// Config: the settings of a communicator, given when it connects.

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>

namespace tutti {

class Transport;

/// A field left zero or empty takes its value from the environment, or else the default.
/// docs/settings.md lists the values.
///
/// A route is a back end. In NCCL's terms, "memory" and "pinned" are shm, "network" is net, "peer"
/// is P2P; "staged" copies device buffers through the host. The algorithm "direct" is all-pairs.
struct Config {
  std::chrono::milliseconds timeout{0};  ///< TUTTI_TIMEOUT
  std::optional<bool> reproducible{};    ///< TUTTI_REPRODUCIBLE
  std::string transport{};               ///< TUTTI_TRANSPORT
  std::string route{};                   ///< TUTTI_ROUTE
  std::string algorithm{};               ///< TUTTI_ALGORITHM
  std::string interface {};              ///< TUTTI_INTERFACE
  std::string log{};                     ///< TUTTI_LOG
  /// The most thread blocks that one of tutti's kernels may use. TUTTI_MAX_BLOCKS
  int max_blocks = 0;
  /// The most device memory that the communicator may take on one GPU.
  std::size_t max_scratch_bytes = 0;
  /// Makes a transport of your own, which then carries all traffic to the ranks that it reaches.
  std::function<std::unique_ptr<Transport>()> make_transport{};
  std::string ports{};                   ///< TUTTI_PORTS
  std::string secret{};                  ///< TUTTI_SECRET
  std::optional<bool> tls{};             ///< TUTTI_TLS
  std::chrono::milliseconds silence{0};  ///< TUTTI_SILENCE: the keepalive timeout for a dead host
  std::string trace{};                   ///< TUTTI_TRACE
  std::string tuning{};                  ///< TUTTI_TUNING
};

}  // namespace tutti
