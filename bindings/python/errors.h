#pragma once

// The library's Error as Python's tutti.Error, and Python's errors as refusals.

#include <string>

#include "bindings/python/interpreter.h"
#include "core/error.h"

namespace tutti::python {

void translate_errors();
nb::object to_python(const Error& error);

const char* class_name(nb::handle object);
// Python's str(), as UTF-8.
std::string text_of(nb::handle object);
// What an argument's own method has raised, to quote in a refusal. Rethrows the likes of
// KeyboardInterrupt.
std::string reason_of(const nb::python_error& error);

}  // namespace tutti::python
