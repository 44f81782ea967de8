#pragma once

// The methods of Python's Communicator.

#include "bindings/python/comm_handle.h"

namespace tutti::python {

using CommunicatorClass = nb::class_<CommHandle>;

// A required argument of any type. Our own conversions give clearer errors than nanobind's.
inline auto argument(const char* name) { return nb::arg(name).none(); }
inline auto optional_argument(const char* name) { return nb::arg(name) = nb::none(); }

// Connecting, groups, memory and closing.
CommunicatorClass define_communicator(nb::module_& module);
// Collectives and messages.
void define_calls(CommunicatorClass& communicator);

}  // namespace tutti::python
