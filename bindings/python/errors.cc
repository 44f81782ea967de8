#include "bindings/python/errors.h"

#include <nanobind/stl/vector.h>

namespace tutti::python {
namespace {

nb::handle error_class;

}  // namespace

void translate_errors() {
  error_class = nb::object(nb::module_::import_("tutti._errors").attr("Error")).release();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      PyErr_SetObject(error_class.ptr(), to_python(error).ptr());
    }
  });
}

nb::object to_python(const Error& error) {
  // The message may quote a path or a host name in any encoding.
  const std::string message = message_of(error);
  const nb::object text = guarded_object([&] {
    return PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace");
  });
  return call_python(error_class, nb::str(name(error.code())), text, nb::cast(error.ranks()),
                     nb::cast(error.job_ranks()));
}

const char* class_name(nb::handle object) {
  return object.is_none() ? "None" : Py_TYPE(object.ptr())->tp_name;
}

std::string text_of(nb::handle object) {
  const nb::object text = guarded_object([&] { return PyObject_Str(object.ptr()); });
  const nb::object bytes = guarded_object(
      [&] { return PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace"); });
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

std::string reason_of(const nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) throw nb::python_error(error);
  return fmt::format("{}: {}", class_name(error.value()), text_of(error.value()));
}

}  // namespace tutti::python
