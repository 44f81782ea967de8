#include "bindings/python/numpy.h"

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/ndarrayobject.h>

#include "bindings/python/errors.h"

namespace tutti::python {
namespace {

Element element_of(PyArrayObject* array, const ArrayName& name) {
  const PyArray_Descr* dtype = PyArray_DESCR(array);
  const size_t bytes = PyArray_ITEMSIZE(array);
  if (PyDataType_REFCHK(dtype)) refuse_objects(name);
  if (bytes > 1 && PyArray_ISBYTESWAPPED(array)) refuse_byte_order(name);
  if (PyDataType_ISFLOAT(dtype)) return Element::real(bytes);
  if (PyDataType_ISSIGNED(dtype)) return Element::signed_integer(bytes);
  if (PyDataType_ISUNSIGNED(dtype)) return Element::unsigned_integer(bytes);
  if (PyDataType_ISCOMPLEX(dtype)) return Element::complex_number(bytes);
  if (PyDataType_ISBOOL(dtype)) return {DataType::boolean};

  // The package ml_dtypes defines these.
  std::string_view scalar = dtype->typeobj->tp_name;
  scalar.remove_prefix(scalar.rfind('.') + 1);
  if (scalar == "bfloat16") return {DataType::bf16};
  if (scalar == "float8_e4m3fn") return {DataType::f8e4m3};
  if (scalar == "float8_e5m2") return {DataType::f8e5m2};
  return Element::opaque(bytes);
}

}  // namespace

bool is_numpy_array(nb::handle object) {
  if (PyArray_API != nullptr) return PyArray_Check(object.ptr());
  // The API is loaded at the first array, so that other programs never import NumPy.
  if (!has_type_named(object, "numpy.ndarray")) return false;
  if (guarded(_import_array) < 0) {
    PyArray_API = nullptr;
    throw nb::python_error();
  }
  return PyArray_Check(object.ptr());
}

NumpyArray read_numpy_array(nb::handle object, const ArrayName& name) {
  auto* array = reinterpret_cast<PyArrayObject*>(object.ptr());
  if (!PyArray_CheckExact(array) && has_type_named(object, "MaskedArray"))
    throw_invalid("{} is a masked array, whose mask would be ignored; pass its data", name);
  size_t count = 1;
  for (int axis = 0; axis < PyArray_NDIM(array); ++axis) count *= PyArray_DIM(array, axis);
  return {PyArray_DATA(array), count, element_of(array, name), PyArray_IS_C_CONTIGUOUS(array) != 0,
          PyArray_ISWRITEABLE(array) == 0};
}

bool have_one_dtype(nb::handle a, nb::handle b) {
  return PyArray_EquivArrTypes(reinterpret_cast<PyArrayObject*>(a.ptr()),
                               reinterpret_cast<PyArrayObject*>(b.ptr()));
}

}  // namespace tutti::python
