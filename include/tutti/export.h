#pragma once

#define TUTTI_API __attribute__((visibility("default")))
