#include "bindings/python/array.h"

#ifdef TUTTI_HAVE_CUDA
#include <tutti/cuda/device.h>
#endif

#include "bindings/python/arguments.h"
#include "bindings/python/errors.h"
#include "bindings/python/numpy.h"

namespace tutti::python {
namespace {

#ifdef TUTTI_HAVE_CUDA
constexpr bool kHasCuda = true;
#else
constexpr bool kHasCuda = false;
#endif

PyObject* device_method() {
  static PyObject* const name = PyUnicode_InternFromString("__dlpack_device__");
  return name;
}

[[noreturn]] void refuse_strides(const ArrayName& name) {
  throw_invalid("{} is strided or transposed; pass a C-contiguous array", name);
}

Location location_of(nb::dlpack::device device, const ArrayName& name) {
  switch (device.device_type) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
      return Location::host();
    case nb::device::cuda::value:
    case nb::device::cuda_managed::value:
      if (kHasCuda) return Location::device(device.device_id);
      fail(ErrorCode::unsupported,
           "{} is on a GPU, but tutti was built without CUDA: set CUDA_HOME to the CUDA Toolkit, "
           "and install it again with pip's --force-reinstall --no-cache-dir",
           name);
    default:
      fail(ErrorCode::unsupported,
           "{} is on a device of DLPack's type {}; tutti takes host and CUDA memory", name,
           device.device_type);
  }
}

// Calls `__dlpack__`, as the newest version or else the oldest.
nb::object export_capsule(nb::handle object, nb::dlpack::device device, StreamView stream,
                          const ArrayName& name) {
  const Location location = location_of(device, name);
#ifdef TUTTI_HAVE_CUDA
  // CuPy takes the pending work from the current GPU's stream, and PyTorch refuses any other GPU.
  std::optional<cuda::DeviceScope> scope;
  if (device.device_type == nb::device::cuda::value && cuda::device_count() > 1)
    scope.emplace(device.device_id);
#endif
  const nb::object method =
      guarded_object([&] { return PyObject_GetAttrString(object.ptr(), "__dlpack__"); });
  const nb::tuple none;
  nb::dict keywords;
  const auto call = [&] { return PyObject_Call(method.ptr(), none.ptr(), keywords.ptr()); };
  // DLPack forbids 0, and has 1 for the default stream.
  if (location.is_device())
    keywords["stream"] = std::max<uintptr_t>(reinterpret_cast<uintptr_t>(stream.get()), 1);
  keywords["max_version"] = nb::make_tuple(nb::dlpack::major_version, nb::dlpack::minor_version);
  if (PyObject* capsule = guarded(call)) return nb::steal(capsule);
  if (PyErr_ExceptionMatches(PyExc_TypeError) == 0) throw nb::python_error();
  PyErr_Clear();
  nb::del(keywords["max_version"]);
  return guarded_object(call);
}

// PyTorch exports these as if their memory held their values.
void check_torch_tensor(nb::handle object, const dlpack::Tensor& tensor, const ArrayName& name) {
  const auto ask = [&](const char* method) { return call_python(find_attribute(object, method)); };
  if (ask("is_neg").ptr() == Py_True)
    throw_invalid("{} is negated lazily; pass its resolve_neg()", name);
  const size_t offset = to_size(ask("storage_offset"), "storage_offset") * (tensor.dtype.bits / 8);
  if (reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset == offset) {
    throw_invalid("{} ({}) has no memory of its own; for a DTensor, pass its to_local()", name,
                  class_name(object));
  }
}

}  // namespace

// It delegates so that the destructor runs after a refusal.
Array::Array(nb::handle object, const ArrayName& name, Access access, StreamView stream) : Array() {
  object_ = object.inc_ref().ptr();
  try {
    if (is_numpy_array(object)) {
      borrow_numpy(name);
    } else if (guarded([&] { return PyObject_HasAttr(object_, device_method()); }) != 0) {
      borrow_dlpack(name, stream);  // Only this protocol knows of devices and streams.
    } else if (PyObject_CheckBuffer(object_) != 0) {
      borrow_buffer(name);
    } else {
      throw_invalid("{} must be an array with DLPack or the buffer protocol, not {}", name,
                    class_name(object));
    }
  } catch (const nb::python_error& error) {
    throw_invalid("{} ({}) would not share its memory: {}", name, class_name(object),
                  reason_of(error));
  }
  if (access == Access::write && why_read_only_ != nullptr)
    throw_invalid("{} is {}, but the call writes to it", name, why_read_only_);
  if (count_ > 0 && reinterpret_cast<uintptr_t>(data_) % size_of(element_.type) != 0)
    throw_invalid("{} is not aligned for {}; pass a copy", name, describe_element());
}

Array::Array(Array&& other) noexcept
    : object_(std::exchange(other.object_, nullptr)),
      capsule_(std::exchange(other.capsule_, nullptr)),
      view_(std::exchange(other.view_, {})),
      data_(other.data_),
      count_(other.count_),
      element_(other.element_),
      location_(other.location_),
      why_read_only_(other.why_read_only_) {}

Array::~Array() {
  guarded([&] {
    if (view_.obj != nullptr) PyBuffer_Release(&view_);
    Py_XDECREF(capsule_);
    Py_XDECREF(object_);
  });
}

bool Array::has_same_element(const Array& other) const {
  if (element_ != other.element_) return false;
  // Opaque elements of one size may still differ, as seconds and milliseconds do.
  return element_.kind != Element::Kind::opaque || !is_numpy_array(object_) ||
         !is_numpy_array(other.object_) || have_one_dtype(object_, other.object_);
}

std::string Array::describe_element() const {
  if (const nb::object dtype = find_attribute(object_, "dtype")) return text_of(dtype);
  if (view_.format != nullptr) return fmt::format("format {}", in_quotes(view_.format));
  return fmt::format("{} x {}", name(element_.type), element_.units);
}

void Array::borrow_numpy(const ArrayName& name) {
  const NumpyArray array = read_numpy_array(object_, name);
  if (!array.is_contiguous) refuse_strides(name);
  if (array.is_read_only) why_read_only_ = "read-only";
  data_ = array.data;
  count_ = array.count;
  element_ = array.element;
}

void Array::borrow_buffer(const ArrayName& name) {
  if (guarded([&] { return PyObject_GetBuffer(object_, &view_, PyBUF_RECORDS_RO); }) != 0)
    throw nb::python_error();
  element_ = element_of_format(view_.format != nullptr ? view_.format : "B", view_.itemsize, name);
  if (PyBuffer_IsContiguous(&view_, 'C') == 0) refuse_strides(name);
  if (view_.readonly != 0) why_read_only_ = "read-only";
  data_ = view_.buf;
  count_ = view_.itemsize > 0 ? view_.len / view_.itemsize : 0;
}

void Array::borrow_dlpack(const ArrayName& name, StreamView stream) {
  const nb::tuple device =
      to_tuple(guarded_object([&] { return PyObject_CallMethodNoArgs(object_, device_method()); }),
               "the result of __dlpack_device__");
  if (device.size() != 2) throw_invalid("{}.__dlpack_device__ gave {}", name, text_of(device));
  const nb::dlpack::device where{to_int(device[0], "DLPack's device type"),
                                 to_int(device[1], "DLPack's device index")};
  capsule_ = export_capsule(object_, where, stream, name).release().ptr();

  if (PyCapsule_IsValid(capsule_, "dltensor_versioned") != 0) {
    const auto& versioned = *static_cast<const dlpack::VersionedTensor*>(
        PyCapsule_GetPointer(capsule_, "dltensor_versioned"));
    if (versioned.major != nb::dlpack::major_version)
      fail(ErrorCode::unsupported, "{} has version {} of DLPack", name, versioned.major);
    if ((versioned.flags & dlpack::kIsCopy) != 0) why_read_only_ = "shared only as a copy";
    if ((versioned.flags & dlpack::kReadOnly) != 0) why_read_only_ = "read-only";
    read_tensor(versioned.tensor, name);
  } else if (PyCapsule_IsValid(capsule_, "dltensor") != 0) {
    // This kind has no flag for it.
    if (!find_attribute(object_, "__setitem__")) why_read_only_ = "read-only";
    read_tensor(*static_cast<const dlpack::Tensor*>(PyCapsule_GetPointer(capsule_, "dltensor")),
                name);
  } else {
    throw_invalid("{}.__dlpack__ gave {}, which holds no tensor", name, class_name(capsule_));
  }
  // JAX sets no flag, and has a __setitem__ that raises. A write would also change other arrays
  // that share the memory, and miss the copy that it keeps on the host.
  if (has_type_named(object_, "jaxlib.")) why_read_only_ = "a JAX array, which is immutable";
}

void Array::read_tensor(const dlpack::Tensor& tensor, const ArrayName& name) {
  location_ = location_of(tensor.device, name);
  element_ = element_of_dlpack(tensor.dtype, name);
  data_ = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset);
  bool is_contiguous = true;
  count_ = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.strides != nullptr && tensor.shape[axis] != 1)
      is_contiguous &= tensor.strides[axis] == static_cast<int64_t>(count_);
    count_ *= tensor.shape[axis];
  }
  if (!is_contiguous && count_ > 0) refuse_strides(name);
  if (count_ > 0 && has_type_named(object_, "torch._C.TensorBase"))
    check_torch_tensor(object_, tensor, name);
}

}  // namespace tutti::python
