#pragma once

// CUDA helpers. They work without a communicator. docs/cuda.md shows them.

#include <tutti/cuda/allocator.h>
#include <tutti/cuda/check.h>
#include <tutti/cuda/copy.h>
#include <tutti/cuda/device.h>
#include <tutti/cuda/grid.h>
#include <tutti/cuda/memory.h>
#include <tutti/cuda/stream.h>
#include <tutti/cuda/types.h>
