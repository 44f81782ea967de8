#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/config.h>

#include "core/clock.h"
#include "core/log.h"
#include "core/types.h"

namespace tutti {

enum class TransportKind : uint8_t { automatic, shm, tcp, ucx };
inline constexpr std::array kTransportNames{"auto", "shm", "tcp", "ucx"};

enum class RouteKind : uint8_t {
  automatic,
  memory,
  network,
  peer,
  shared_gpu,
  staged,
  nccl,
  pinned
};
inline constexpr std::array kRouteNames{"auto",       "memory", "network", "peer",
                                        "shared-gpu", "staged", "nccl",    "pinned"};

enum class Algorithm : uint8_t {
  automatic,
  ring,
  recursive_doubling,
  halving_doubling,
  bcube,
  tree,
  direct,
  binomial,
  chain,
  scatter_allgather,
  one_shot,
  two_shot
};
inline constexpr std::array kAlgorithmNames{
    "auto",     "ring",  "recursive-doubling", "halving-doubling", "bcube",   "tree", "direct",
    "binomial", "chain", "scatter-allgather",  "one-shot",         "two-shot"};

inline const char* name(TransportKind kind) {
  return kTransportNames.at(static_cast<size_t>(kind));
}
inline const char* name(RouteKind kind) { return kRouteNames.at(static_cast<size_t>(kind)); }
inline const char* name(Algorithm kind) { return kAlgorithmNames.at(static_cast<size_t>(kind)); }

inline bool is_device_route(RouteKind kind) {
  return kind != RouteKind::automatic && kind != RouteKind::memory && kind != RouteKind::network;
}

inline constexpr int kMaxRanks = 1 << 16;

// The default, 0 to 0, lets the system pick any port.
struct PortRange {
  int first = 0;
  int last = 0;
};

struct TuningTable;

// A Config completed from the environment and the defaults, with every value checked.
struct Settings {
  milliseconds timeout = 10min;
  bool reproducible = false;
  TransportKind transport = TransportKind::automatic;
  RouteKind route = RouteKind::automatic;
  Algorithm algorithm = Algorithm::automatic;
  int bcube_base = 4;
  std::vector<std::string> interfaces;
  LogLevel log = LogLevel::warn;
  int max_blocks = 0;  // 0: as many as the route wants.
  size_t max_scratch_bytes = 56 * kMiB;
  std::function<std::unique_ptr<Transport>()> make_transport;
  PortRange ports;
  std::string secret;
  bool tls = false;
  milliseconds silence = 30s;
  std::string trace;
  std::shared_ptr<const TuningTable> table;

  // Whether each rank counts as a host of its own.
  bool keeps_ranks_apart() const {
    return (transport != TransportKind::automatic && transport != TransportKind::shm) ||
           make_transport;
  }
  // The settings that all ranks must share, as text to compare and to show.
  std::string shared() const;
};

// Throws `invalid_argument` on a bad value.
Settings read_settings(const Config& config);

// TUTTI_ names in the environment that are not settings.
std::vector<std::string> unknown_variables();

// An environment variable without surrounding blanks. Empty counts as unset.
std::optional<std::string> variable(const char* name);

// `what` names the setting in the error.
int parse_integer(std::string_view what, std::string_view text, int min, int max);

}  // namespace tutti
