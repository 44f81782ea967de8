#pragma once

#include <functional>

#include "rank.h"

namespace tutti::nccl {

// Sets `*handle` at once, and submits a task that connects it through `make`. If `make` throws or
// returns no communicator, the task resets `*handle` to null.
void create_comm(ncclComm_t* handle, std::optional<int> device, int max_blocks,
                 const std::shared_ptr<Rank>& parent,
                 const std::function<std::optional<Communicator>()>& make);

// Throws unless the ID is from this library.
std::string invitation_in(const ncclUniqueId& id);

// The config's maxCTAs, if it has one.
inline std::optional<int> max_blocks_in(const ncclConfig_t* config) {
  return config != nullptr && config->maxCTAs > 0 ? std::optional(config->maxCTAs) : std::nullopt;
}

}  // namespace tutti::nccl
