#pragma once

#include <string>

#include <tutti/buffer.h>
#include <tutti/memory.h>
#include <tutti/options.h>

#include "bindings/python/element.h"
#include "bindings/python/interpreter.h"

namespace tutti::python {

enum class Access : uint8_t { read, write };

// The memory of a Python array, borrowed through the buffer protocol or DLPack for as long as this
// object lives. It is made and destroyed with the GIL.
class Array {
 public:
  // Refuses what a call cannot use in place. The producer of an array on a GPU orders its pending
  // work before `stream`, or before the default stream if that is unset.
  Array(nb::handle object, const ArrayName& name, Access access, StreamView stream);
  Array(Array&& other) noexcept;
  Array& operator=(Array&&) = delete;
  ~Array();

  Buffer buffer() const { return {data_, count_ * element_.units, element_.type}; }
  const Element& element() const { return element_; }
  Location location() const { return location_; }
  bool has_same_element(const Array& other) const;
  // For errors, in the words of the array's own framework.
  std::string describe_element() const;

 private:
  Array() = default;
  void borrow_numpy(const ArrayName& name);
  void borrow_buffer(const ArrayName& name);
  void borrow_dlpack(const ArrayName& name, StreamView stream);
  void read_tensor(const dlpack::Tensor& tensor, const ArrayName& name);

  // Raw references, since dropping them may run Python code and so must be `guarded`.
  PyObject* object_ = nullptr;
  PyObject* capsule_ = nullptr;  // It stays unconsumed, and so calls the producer's deleter itself.
  Py_buffer view_{};
  void* data_ = nullptr;
  size_t count_ = 0;
  Element element_;
  Location location_ = Location::host();
  const char* why_read_only_ = nullptr;
};

}  // namespace tutti::python
