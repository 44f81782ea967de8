#include "bindings/python/memory.h"

#include <nanobind/stl/optional.h>

namespace tutti::python {
namespace {

nb::dlpack::device device_of(const MemoryHandle& self) {
  const Location location = self.registration->location();
  return {location.is_device() ? nb::device::cuda::value : nb::device::cpu::value,
          location.index()};
}

int get_buffer(PyObject* object, Py_buffer* view, int flags) {
  view->obj = nullptr;
  const MemoryHandle* self = nb::inst_ready(object) ? nb::inst_ptr<MemoryHandle>(object) : nullptr;
  if (self == nullptr || self->registration->location().is_device()) {
    PyErr_SetString(PyExc_BufferError, "this is not host memory; use DLPack");
    return -1;
  }
  const RegisteredMemory& memory = self->registration->memory();
  return PyBuffer_FillInfo(view, object, memory.data(), static_cast<Py_ssize_t>(memory.bytes()), 0,
                           flags);
}

nb::object to_dlpack(const MemoryHandle& self, const nb::kwargs& keywords) {
  const RegisteredMemory& memory = self.registration->memory();
  const nb::dlpack::device device = device_of(self);
  nb::ndarray<nb::array_api, uint8_t> bytes(memory.data(), {memory.bytes()}, nb::find(self), {},
                                            nb::dtype<uint8_t>(), device.device_type,
                                            device.device_id);
  return bytes.cast(nb::rv_policy::reference).attr("__dlpack__")(**keywords);
}

}  // namespace

Registration::~Registration() {
  // Freeing device memory waits for kernels, which may wait for another thread's rank.
  const WithoutGil scope;
  memory_ = {};
}

void define_memory(nb::module_& module) {
  static const PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {}};
  nb::class_<MemoryHandle>(module, "RegisteredMemory", nb::type_slots(slots), nb::is_final(),
                           nb::is_weak_referenceable(), R"(Memory on which calls can be zero-copy.

It is an array of bytes: view it with `numpy.frombuffer(memory, dtype)`, or on a GPU with
`cupy.from_dlpack(memory).view(dtype)`. It lasts while any view or open call uses it, also after
the communicator is closed.)")
      .def_prop_ro(
          "nbytes", [](const MemoryHandle& self) { return self.registration->memory().bytes(); },
          "Its size.")
      .def_prop_ro(
          "device",
          [](const MemoryHandle& self) {
            const Location location = self.registration->location();
            return location.is_device() ? std::optional(location.index()) : std::nullopt;
          },
          "The index of its GPU, or None for host memory.")
      .def("__dlpack__", to_dlpack,
           nb::sig("def __dlpack__(self, **keywords: typing.Any) -> typing.Any"),
           "Shares the memory. It does not wait for calls that are open on it.")
      .def(
          "__dlpack_device__",
          [](const MemoryHandle& self) {
            return nb::make_tuple(device_of(self).device_type, device_of(self).device_id);
          },
          nb::sig("def __dlpack_device__(self) -> tuple[int, int]"));
}

}  // namespace tutti::python
