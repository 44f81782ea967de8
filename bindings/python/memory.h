#pragma once

// Registered memory, as an array of bytes.

#include <memory>
#include <optional>

#include <tutti/memory.h>

#include "bindings/python/array.h"

namespace tutti::python {

// Owned by its Python object, which each view holds in turn, and by the calls that use it.
class Registration {
 public:
  Registration(RegisteredMemory memory, Location location, std::optional<Array> array = {})
      : array_(std::move(array)), memory_(std::move(memory)), location_(location) {}
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration();

  const RegisteredMemory& memory() const { return memory_; }
  Location location() const { return location_; }

 private:
  std::optional<Array> array_;  // What was registered, if the memory is not the library's.
  RegisteredMemory memory_;
  Location location_;
};

// Python's RegisteredMemory.
struct MemoryHandle {
  std::shared_ptr<Registration> registration;
};

void define_memory(nb::module_& module);

}  // namespace tutti::python
