#pragma once

#include <memory>
#include <vector>

#include "bindings/python/array.h"
#include "bindings/python/memory.h"

namespace tutti::python {

struct InOut {
  ConstBuffer in;
  Buffer out;
};

// The arrays of one call, and all else that must live until it is done.
class Operands {
 public:
  // Before the first array. `op` is unset for a call that reduces nothing.
  void begin(std::optional<Op> op, StreamView stream) {
    op_ = op;
    stream_ = stream;
    arrays_.reserve(2);
  }

  Buffer add(nb::handle array, const ArrayName& name, Access access) {
    return add(array, name, access, stream_);
  }
  Buffer add(nb::handle array, const ArrayName& name, Access access, StreamView stream);
  // A null handle is a buffer that this rank does not use.
  InOut add_pair(nb::handle array, nb::handle out);
  // Refuses arrays that the library cannot tell apart, such as complex64 and float32.
  void require_one_element() const;
  // Whether the arrays are on a GPU, but have no data from which the library could tell.
  bool are_empty_on_device() const;
  // How many of the library's elements make one of the arrays'.
  size_t units() const { return arrays_.front().element().units; }
  // Counts of the arrays' elements, as counts of the library's.
  std::vector<size_t> to_counts(nb::handle counts, std::string_view name) const;

  // A stream's object, for one.
  void keep(nb::handle object) { objects_.push_back(nb::borrow(object)); }
  // The library reads a registration during each call on its memory.
  void keep_if_used(const std::shared_ptr<Registration>& registration);

 private:
  std::optional<Op> op_;
  StreamView stream_;
  std::vector<Array> arrays_;
  std::vector<nb::object> objects_;
  std::vector<std::shared_ptr<Registration>> registrations_;
};

}  // namespace tutti::python
