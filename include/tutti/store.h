#pragma once

// Store: the interface for bootstrapping a job through a key-value store of your own.

#include <optional>
#include <string>

#include <tutti/export.h>

namespace tutti {

/// A key-value store that all ranks can reach. tutti uses it only during `connect`.
/// Keys are short and made of letters, digits, '.' and '-'. Values are arbitrary bytes, at most 1
/// MiB. Entries left by an earlier job are ignored; two jobs must not connect through it at once.
class TUTTI_API Store {
 public:
  virtual ~Store() = default;

  /// Replaces any earlier value. A reader sees the old or the new value, never a part of one.
  virtual void set(const std::string& key, const std::string& value) = 0;
  /// Does not wait for a key that is missing.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

}  // namespace tutti
