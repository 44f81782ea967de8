#pragma once

#include <string>

#include "collective/schedules/schedule.h"

namespace tutti::test {

// Runs all ranks' schedules on symbols. Returns the first fault, or nothing if:
//  - each send meets a receive of its size, with no buffering, and all ranks finish;
//  - within a round, nothing writes what another step reads or writes;
//  - each output holds each contribution that it should exactly once, and an average is divided
//  once;
//  - all ranks hold the same expression, which with `in_rank_order` is the fold from left to right.
std::string find_fault(const CollShape& shape, const std::vector<Schedule>& schedules,
                       bool in_rank_order);

}  // namespace tutti::test
