// The extension module, and the bootstrap through PyTorch's store.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"

namespace tutti::pytorch {
namespace {

namespace py = pybind11;

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }
  std::optional<std::string> get(const std::string& key) override {
    try {
      check_signals();
    } catch (...) {
      interruption = std::current_exception();
      throw;
    }
    return store_->check({key}) ? std::optional(store_->get_to_str(key)) : std::nullopt;
  }

  // What a signal handler raised, such as KeyboardInterrupt. tutti would turn it into an Error, so
  // `connect` rethrows the original.
  std::exception_ptr interruption;

 private:
  c10::intrusive_ptr<c10d::Store> store_;
};

c10::intrusive_ptr<Backend> connect(const c10::intrusive_ptr<c10d::Store>& theirs, int rank,
                                    int size, std::chrono::milliseconds timeout,
                                    std::vector<int> global_ranks) {
  TorchStore store(theirs);
  try {
    return c10::make_intrusive<Backend>(
        Communicator::connect(rank, size, store, {.timeout = timeout}), timeout,
        std::move(global_ranks));
  } catch (const Error& error) {
    if (store.interruption) std::rethrow_exception(store.interruption);
    throw_backend_error(error.what());
  }
}

// PyTorch deep-copies a backend's options for a split.
struct CopyableOptions final : c10d::Backend::Options {
  explicit CopyableOptions(const c10d::Backend::Options& plain) : c10d::Backend::Options(plain) {}
};

}  // namespace

PYBIND11_MODULE(_native, module) {
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<CopyableOptions, c10d::Backend::Options, c10::intrusive_ptr<CopyableOptions>>(
      module, "Options")
      .def("__deepcopy__", [](const CopyableOptions& self, const py::dict&) {
        return c10::make_intrusive<CopyableOptions>(self);
      });
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly(
          "options",
          [](Backend& self) {
            return c10::make_intrusive<CopyableOptions>(*self.getBackendOptions());
          })
      .def("_set_default_timeout", &Backend::setTimeout)
      // Nothing to do: ranks outside a new group take no part in creating it.
      .def("perform_nocolor_split", [](Backend&, const py::object&) {});
  module.def("connect", &connect, without_gil);
  module.def("close_all", &CommHandle::close_all, without_gil);
}

}  // namespace tutti::pytorch
