#pragma once

// The whole API, less the CUDA helpers of <tutti/cuda.h>.

#include <tutti/communicator.h>
#include <tutti/error.h>
#include <tutti/transport.h>
