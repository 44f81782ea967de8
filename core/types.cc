#include "core/types.h"

namespace tutti {

const char* name(DataType type) noexcept {
  const auto index = static_cast<size_t>(type);
  return index < kTypeNames.size() ? kTypeNames[index] : "?";
}

const char* name(Op op) noexcept {
  const auto index = static_cast<size_t>(op);
  return index < kOpNames.size() ? kOpNames[index] : "?";
}

const char* name(Compression compression) noexcept {
  const auto index = static_cast<size_t>(compression);
  return index < kCompressionNames.size() ? kCompressionNames[index] : "?";
}

}  // namespace tutti
