// The methods of Communicator that move no data: connecting, groups, memory and closing.

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/python/arguments.h"
#include "bindings/python/errors.h"
#include "bindings/python/methods.h"

namespace tutti::python {
namespace {

template <class Connect>
nb::object connect_by(Connect connect) {
  std::optional<Communicator> comm;
  wait_interruptibly([&] { comm = connect(); });
  return CommHandle::make(std::move(*comm));
}

nb::object from_environment(nb::handle config) {
  return connect_by(
      [config = to_config(config)] { return Communicator::from_environment(config); });
}

nb::object connect(nb::handle rank, nb::handle size, nb::handle rendezvous, nb::handle config) {
  return connect_by([rank = to_int(rank, "rank"), size = to_int(size, "size"),
                     rendezvous = to_string(rendezvous, "rendezvous"), config = to_config(config)] {
    return Communicator::connect(rank, size, rendezvous, config);
  });
}

std::string invite(nb::handle config) {
  const Config converted = to_config(config);
  const WithoutGil scope;
  return Communicator::invite(converted);
}

nb::object split(CommHandle& self, nb::handle color, nb::handle key) {
  const auto place = self.read_collective([&] {
    return std::array{to_int(color, "color"), to_int(key, "key")};
  });
  return CommHandle::make(
      self.run([&](Communicator& comm) { return comm.split(place[0], place[1]); }));
}

nb::object subgroup(CommHandle& self, nb::handle ranks) {
  const std::vector<int> members = to_ints(ranks, "ranks");
  return CommHandle::make(self.run([&](Communicator& comm) { return comm.subgroup(members); }));
}

nb::object shrink(CommHandle& self) {
  nb::object survivors =
      CommHandle::make(self.run([](Communicator& comm) { return comm.shrink(); }));
  self.drop_finished_calls();
  return survivors;
}

nb::object allocate(CommHandle& self, nb::handle nbytes, nb::handle device) {
  Location where = Location::host();
  const size_t bytes = self.read_collective([&] {
    if (!device.is_none()) where = Location::device(to_int(device, "device"));
    return to_size(nbytes, "nbytes");
  });
  return self.add_registration(std::make_shared<Registration>(
      self.run([&](Communicator& comm) { return comm.allocate(bytes, where); }), where));
}

nb::object register_memory(CommHandle& self, nb::handle object) {
  Array array = self.read_collective([&] { return Array(object, "array", Access::write, {}); });
  RegisteredMemory memory =
      self.run([&](Communicator& comm) { return comm.register_memory(array.buffer()); });
  const Location where = array.location();
  return self.add_registration(
      std::make_shared<Registration>(std::move(memory), where, std::move(array)));
}

void prepare(CommHandle& self, nb::handle devices) {
  const std::vector<int> indices =
      self.read_collective([&] { return to_ints(devices, "devices"); });
  self.run([&](Communicator& comm) {
    comm.prepare(indices);
    return Work();
  });
}

nb::object counters(CommHandle& self) {
  const Counters counters = self.get().counters();
  nb::list waited;
  for (const std::chrono::duration<double> time : counters.waited) waited.append(time.count());
  static const nb::handle counters_class =
      nb::object(nb::module_::import_("tutti._counters").attr("Counters")).release();
  return call_python(counters_class, nb::int_(counters.calls), nb::int_(counters.bytes), waited);
}

// After an exception, the other ranks may never finish this one's calls.
void leave_block(CommHandle& self, nb::handle /*type*/, nb::handle exception,
                 nb::handle /*traceback*/) {
  const bool is_clean_exit = PyErr_GivenExceptionMatches(exception.ptr(), PyExc_SystemExit) != 0 &&
                             !nb::bool_(exception.attr("code"));
  if (!exception.is_none() && !is_clean_exit && self.has_unfinished_calls()) self.abort();
  self.close();
}

std::string represent(const CommHandle& self) {
  return fmt::format("<tutti.Communicator: rank {} of {}{}>", self.rank(), self.size(),
                     self.is_closed() ? ", closed" : "");
}

void define_connecting(CommunicatorClass& type) {
  type.def_static(
      "from_environment", from_environment, optional_argument("config"),
      nb::sig("def from_environment(config: tutti._config.Config | None = None) -> Communicator"),
      R"(Joins the job of mpirun, srun, torchrun or another launcher.

Or the one that TUTTI_RANK, TUTTI_SIZE and TUTTI_RENDEZVOUS describe. With none, this process is
the only rank.)");
  type.def_static("connect", connect, argument("rank"), argument("size"), argument("rendezvous"),
                  optional_argument("config"),
                  nb::sig("def connect(rank: int, size: int, rendezvous: str, config: "
                          "tutti._config.Config | None = None) -> Communicator"),
                  R"(Joins a job of `size` processes or threads.

`rendezvous` is "tcp://host:port", where rank 0 listens, "file:///directory", or what `invite`
returned.)");
  type.def_static("invite", invite, optional_argument("config"),
                  nb::sig("def invite(config: tutti._config.Config | None = None) -> str"),
                  R"(Starts a rendezvous for one job in this process, which runs until the timeout.

Pass the result, which is a secret, to all ranks by any means, for `connect`.)");
}

void define_groups(CommunicatorClass& type) {
  type.def("split", split, argument("color"), argument("key") = 0,
           nb::sig("def split(self, color: int, key: int = 0) -> Communicator"),
           "Collective. Ranks of one `color` form a communicator, ordered by `key`, then by rank.");
  type.def("subgroup", subgroup, argument("ranks"),
           nb::sig("def subgroup(self, ranks: collections.abc.Iterable[int]) -> Communicator"),
           "A communicator of `ranks`, in that order. Only they call it, all with the same list.");
  type.def("shrink", shrink, nb::sig("def shrink(self) -> Communicator"),
           R"(Returns a working communicator of the surviving ranks, in their old order.

Each survivor calls it once, usually after an error. It raises if this rank was left out, or if the
ranks that called are not a majority of those not proven dead.)");
  type.def(
      "parent_ranks", [](CommHandle& self) { return self.get().parent_ranks(); },
      "Each rank's number in the communicator that was shrunk or split. Otherwise 0, 1, 2, ...");
}

void define_registering(CommunicatorClass& type) {
  type.def(
      "allocate", allocate, argument("nbytes"), optional_argument("device"),
      nb::sig("def allocate(self, nbytes: int, device: int | None = None) -> RegisteredMemory"),
      R"(Collective. Allocates registered memory on the host, or on the GPU with that index.

The other ranks on this host access it directly. It is not initialised.)");
  type.def("register_memory", register_memory, argument("array"),
           nb::sig("def register_memory(self, array: tutti._types.Array) -> RegisteredMemory"),
           R"(Collective. Registers `array` for as long as the result lives, which keeps it alive.

The other ranks on this host then access it directly, if its kind of memory allows.)");
  type.def("prepare", prepare, argument("devices"),
           nb::sig("def prepare(self, devices: collections.abc.Iterable[int]) -> None"),
           "Collective. Sets up this rank's GPUs, as the first call on one would otherwise do.");
}

void define_ending(CommunicatorClass& type) {
  type.def("check", &CommHandle::check, "Raises if the communicator has failed.");
  type.def("abort", &CommHandle::abort,
           "Fails the communicator on every rank. Any thread may call it; it returns at once.");
  type.def("close", &CommHandle::close,
           R"(Waits for this rank's open calls, until their deadlines, and leaves the group.

Call `abort` first not to wait. Dropping the communicator and its Works closes it too. If another
thread is in a call, it is closed when that call returns.)");
  type.def(
      "__enter__", [](nb::handle_t<CommHandle> self) { return nb::borrow(self); },
      nb::sig("def __enter__(self) -> Communicator"));
  type.def(
      "__exit__", leave_block, argument("type"), argument("exception"), argument("traceback"),
      nb::sig("def __exit__(self, type: object, exception: object, traceback: object) -> None"),
      "Closes it. After an exception, it first aborts if any call is open.");
}

}  // namespace

CommunicatorClass define_communicator(nb::module_& module) {
  CommunicatorClass type(module, "Communicator", nb::is_final(), nb::is_weak_referenceable(),
                         R"(One rank of a group. Make one with `from_environment` or `connect`.

All ranks make the same collective calls in the same order. A call sees each array as flat, in C
order. Every call that moves data returns a `Work`, and takes these keywords:

stream: For arrays on a GPU, orders the call on this CUDA stream and returns at once.
async_op: Returns at once although there is no stream. Otherwise the call is done on return.
timeout: The longest wait for another rank, in seconds, in place of the communicator's.

Those that reduce also take:

op: "sum", "avg", "product", "min", "max", "bit_and", "bit_or" or "bit_xor".
scale: Multiplies this rank's floating-point input first.

Ctrl-C in a call that blocks aborts the communicator.)");
  type.def_prop_ro("rank", &CommHandle::rank, "This rank's number, from 0.");
  type.def_prop_ro("size", &CommHandle::size, "The number of ranks.");
  type.def("__repr__", represent);
  type.def("counters", counters, nb::sig("def counters(self) -> tutti._counters.Counters"),
           "What this rank has done. Any thread may call it, also after a failure.");
  define_connecting(type);
  define_groups(type);
  define_registering(type);
  define_ending(type);
  return type;
}

}  // namespace tutti::python
