#pragma once

// TUTTI_API marks the symbols that the shared library exports.

#define TUTTI_API __attribute__((visibility("default")))
