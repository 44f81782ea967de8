#include "core/test_hooks.h"

namespace tutti {

constinit const Thresholds& thresholds = test_hooks.thresholds;

}  // namespace tutti
