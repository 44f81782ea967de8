#pragma once

// A symbolic checker, which proves a set of schedules correct without a transport or real data.

#include <string>

#include "collective/schedules/schedule.h"

namespace tutti::test {

// Runs all ranks' schedules on symbols. Returns the first fault, or an empty string if:
//  - each send matches a receive of its size, with no buffering, and all ranks finish;
//  - within a round, nothing writes what another step reads or writes;
//  - each output has each of its contributions exactly once, and an average is divided once;
//  - all ranks add in the same order, which with `in_rank_order` is from rank 0 upwards.
std::string find_fault(const CollShape& shape, const std::vector<Schedule>& schedules,
                       bool in_rank_order);

}  // namespace tutti::test
