// The extension module, tutti._native.

#include "bindings/python/errors.h"
#include "bindings/python/methods.h"

namespace tutti::python {
namespace {

void at_exit() {
  try {
    // After an uncaught exception, the other ranks may never finish this one's calls.
    if (PySys_GetObject("last_value") == nullptr) CommHandle::finish_all();
  } catch (...) {
    begin_exit();
    throw;
  }
  begin_exit();
}

}  // namespace
}  // namespace tutti::python

NB_MODULE(_native, module) {
  using namespace tutti::python;
  nb::set_leak_warnings(false);  // Daemon threads and open calls keep their objects at exit.
  note_main_thread();
  translate_errors();
  define_memory(module);
  define_work(module);
  CommunicatorClass communicator = define_communicator(module);
  define_calls(communicator);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(at_exit));
}
