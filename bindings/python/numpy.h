#pragma once

// NumPy's arrays, through its C API. That takes a tenth of the time of either protocol, and shows
// the dtypes that they lack, such as bfloat16. NumPy is needed only to build.

#include "bindings/python/element.h"
#include "bindings/python/interpreter.h"

namespace tutti::python {

struct NumpyArray {
  void* data;
  size_t count;
  Element element;
  bool is_contiguous;
  bool is_read_only;
};

bool is_numpy_array(nb::handle object);
NumpyArray read_numpy_array(nb::handle object, const ArrayName& name);
// Of two NumPy arrays.
bool have_one_dtype(nb::handle a, nb::handle b);

}  // namespace tutti::python
