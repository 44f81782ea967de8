// The extension module.

#include <pybind11/chrono.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "backend.h"

namespace tutti::pytorch {

namespace py = pybind11;

PYBIND11_MODULE(_native, module) {
  import_error_class();
  const auto without_gil = py::call_guard<py::gil_scoped_release>();
  py::class_<GroupOptions, c10d::Backend::Options, c10::intrusive_ptr<GroupOptions>>(module,
                                                                                     "Options")
      .def("__deepcopy__", [](const GroupOptions& self, const py::dict&) {
        return c10::make_intrusive<GroupOptions>(self);
      });
  py::enum_<Compression>(module, "Compression")
      .value("none", Compression::none)
      .value("bf16", Compression::bf16)
      .value("int8", Compression::int8);
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly("options", &Backend::group_options)
      .def("_set_default_timeout", &Backend::setTimeout)
      // Nothing to do: ranks outside a new group take no part in creating it.
      .def("perform_nocolor_split", [](Backend&, const py::object&) {})
      .def("get_error", &Backend::getError, without_gil)
      .def("_connect", &Backend::connect, without_gil)
      .def("_join", &Backend::join, without_gil)
      .def("_shrink_to_survivors", &Backend::shrink_to_survivors, without_gil)
      .def("_allreduce_rms_norm", &Backend::allreduce_rms_norm, without_gil)
      .def("_alltoallv_dynamic", &Backend::alltoallv_dynamic, without_gil)
      .def("_compressed_allreduce", &Backend::compressed_allreduce, without_gil)
      .def("_compressed_reduce_scatter", &Backend::compressed_reduce_scatter, without_gil)
      .def("_compressed_allgather", &Backend::compressed_allgather, without_gil)
      .def("_compressed_broadcast", &Backend::compressed_broadcast, without_gil)
      .def("_counters", [](Backend& self) {
        const auto [counters, ranks] = self.counters();
        return std::tuple(counters.calls, counters.bytes, ranks, counters.waited);
      });
  module.def("make_backend", [](Backend::StorePtr store, int rank, int size, milliseconds timeout,
                                std::string name, std::string description,
                                std::vector<uint64_t> ranks, bool is_default, bool has_gpu) {
    c10d::Backend::Options options("tutti", timeout);
    options.group_name = std::move(name);
    options.group_desc = std::move(description);
    options.global_ranks_in_group = std::move(ranks);
    return c10::make_intrusive<Backend>(std::move(store), rank, size, options, is_default, has_gpu);
  });
  module.def("close_all", &CommHandle::close_all, without_gil);
}

}  // namespace tutti::pytorch
