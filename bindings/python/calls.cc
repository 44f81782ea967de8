// The methods of Communicator that move data: collectives and messages.

#include "bindings/python/arguments.h"
#include "bindings/python/errors.h"
#include "bindings/python/methods.h"

namespace tutti::python {
namespace {

using Any = nb::handle;

// One call on its way to the library. First its arguments are read, with the GIL, into `operands`.
struct PendingCall {
  Options options;
  Operands operands;
  bool has_stream = false;
  bool only_receives = false;
  std::optional<int> source = any_source;  // Unset if only the library knows.

  void read(const Keywords& keywords) {
    options = to_options(keywords);
    operands.begin(keywords.op ? std::optional(options.op) : std::nullopt, options.stream);
    if (options.stream.is_set()) use_stream(keywords.stream);
  }
  void use_stream(Any stream) {
    has_stream = true;
    operands.keep(stream);
  }

  template <class Issue>
  nb::object run(CommHandle& self, const Issue& issue) {
    self.keep_registrations(operands);
    const bool goes_on = options.async || has_stream;
    // Without data, only a stream marks a call as one on the GPU.
    const bool takes_default_stream = !has_stream && operands.are_empty_on_device();
    if (takes_default_stream) options.stream = nullptr;
    Work work = self.run([&](Communicator& comm) {
      Work issued = issue(comm, options);
      if (!goes_on && takes_default_stream) issued.wait();
      if (!goes_on && !source) source = issued.source();
      return issued;
    });
    nb::object result =
        goes_on ? self.add_open_call(std::move(work), std::move(operands), only_receives)
                : finished_work(*source);
    self.drop_finished_calls();
    return result;
  }
};

// `read(call)` converts the arguments, and returns a function that issues the call without the GIL.
template <class Read>
nb::object collective(CommHandle& self, const Keywords& keywords, Read read) {
  PendingCall call;
  const auto issue = self.read_collective([&] {
    call.read(keywords);
    return read(call);
  });
  return call.run(self, issue);
}

// The root, and the buffers of a call in which only the root uses `array`, or only it uses `out`.
struct Rooted {
  int root;
  InOut buffers;

  static Rooted to_root(const CommHandle& self, Operands& operands, Any array, Any out, Any root) {
    const int rank = to_int(root, "root");
    return {rank, operands.add_pair(array, rank == self.rank() ? out : Any())};
  }
  static Rooted from_root(const CommHandle& self, Operands& operands, Any array, Any out,
                          Any root) {
    const int rank = to_int(root, "root");
    return {rank, operands.add_pair(rank == self.rank() ? array : Any(), out)};
  }
};

nb::object allreduce(CommHandle& self, Any array, Any out, Any compression, Any op, Any scale,
                     Any stream, Any async_op, Any timeout) {
  return collective(
      self, {stream, async_op, timeout, op, scale, compression}, [&](PendingCall& call) {
        const InOut buffers = call.operands.add_pair(array, out.is_none() ? array : out);
        return [=](Communicator& comm, const Options& options) {
          return comm.allreduce(buffers.in, buffers.out, options);
        };
      });
}

nb::object broadcast(CommHandle& self, Any array, Any root, Any compression, Any stream,
                     Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, {}, {}, compression}, [&](PendingCall& call) {
    const int rank = to_int(root, "root");
    const bool only_reads = rank == self.rank() && call.options.compression == Compression::none;
    const Buffer buffer =
        call.operands.add(array, "array", only_reads ? Access::read : Access::write);
    return [=](Communicator& comm, const Options& options) {
      return comm.broadcast(buffer, rank, options);
    };
  });
}

nb::object reduce(CommHandle& self, Any array, Any out, Any root, Any op, Any scale, Any stream,
                  Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, op, scale}, [&](PendingCall& call) {
    const Rooted rooted = Rooted::to_root(self, call.operands, array, out, root);
    return [=](Communicator& comm, const Options& options) {
      return comm.reduce(rooted.buffers.in, rooted.buffers.out, rooted.root, options);
    };
  });
}

nb::object allgather(CommHandle& self, Any array, Any out, Any compression, Any stream,
                     Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, {}, {}, compression}, [&](PendingCall& call) {
    const InOut buffers = call.operands.add_pair(array, out);
    return [=](Communicator& comm, const Options& options) {
      return comm.allgather(buffers.in, buffers.out, options);
    };
  });
}

nb::object reduce_scatter(CommHandle& self, Any array, Any out, Any compression, Any op, Any scale,
                          Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, op, scale, compression},
                    [&](PendingCall& call) {
                      const InOut buffers = call.operands.add_pair(array, out);
                      return [=](Communicator& comm, const Options& options) {
                        return comm.reduce_scatter(buffers.in, buffers.out, options);
                      };
                    });
}

nb::object gather(CommHandle& self, Any array, Any out, Any root, Any stream, Any async_op,
                  Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const Rooted rooted = Rooted::to_root(self, call.operands, array, out, root);
    return [=](Communicator& comm, const Options& options) {
      return comm.gather(rooted.buffers.in, rooted.buffers.out, rooted.root, options);
    };
  });
}

nb::object scatter(CommHandle& self, Any array, Any out, Any root, Any stream, Any async_op,
                   Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const Rooted rooted = Rooted::from_root(self, call.operands, array, out, root);
    return [=](Communicator& comm, const Options& options) {
      return comm.scatter(rooted.buffers.in, rooted.buffers.out, rooted.root, options);
    };
  });
}

nb::object alltoall(CommHandle& self, Any array, Any out, Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const InOut buffers = call.operands.add_pair(array, out.is_none() ? array : out);
    // The library would cut an element of several units in two.
    if (const size_t units = call.operands.units();
        units > 1 && buffers.in.count() / units % self.size() != 0) {
      throw_invalid("array has {} elements, which is not a multiple of the {} ranks",
                    buffers.in.count() / units, self.size());
    }
    return [=](Communicator& comm, const Options& options) {
      return comm.alltoall(buffers.in, buffers.out, options);
    };
  });
}

nb::object barrier(CommHandle& self, Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [](PendingCall&) {
    return [](Communicator& comm, const Options& options) { return comm.barrier(options); };
  });
}

nb::object allgatherv(CommHandle& self, Any array, Any out, Any counts, Any compression, Any stream,
                      Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, {}, {}, compression}, [&](PendingCall& call) {
    const InOut buffers = call.operands.add_pair(array, out);
    return [buffers, counts = call.operands.to_counts(counts, "counts")](Communicator& comm,
                                                                         const Options& options) {
      return comm.allgatherv(buffers.in, buffers.out, counts, options);
    };
  });
}

nb::object reduce_scatterv(CommHandle& self, Any array, Any out, Any counts, Any compression,
                           Any op, Any scale, Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, op, scale, compression},
                    [&](PendingCall& call) {
                      const InOut buffers = call.operands.add_pair(array, out);
                      return [buffers, counts = call.operands.to_counts(counts, "counts")](
                                 Communicator& comm, const Options& options) {
                        return comm.reduce_scatterv(buffers.in, buffers.out, counts, options);
                      };
                    });
}

nb::object gatherv(CommHandle& self, Any array, Any out, Any counts, Any root, Any stream,
                   Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const Rooted rooted = Rooted::to_root(self, call.operands, array, out, root);
    return [rooted, counts = call.operands.to_counts(counts, "counts")](Communicator& comm,
                                                                        const Options& options) {
      return comm.gatherv(rooted.buffers.in, rooted.buffers.out, counts, rooted.root, options);
    };
  });
}

nb::object scatterv(CommHandle& self, Any array, Any out, Any counts, Any root, Any stream,
                    Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const Rooted rooted = Rooted::from_root(self, call.operands, array, out, root);
    return [rooted, counts = call.operands.to_counts(counts, "counts")](Communicator& comm,
                                                                        const Options& options) {
      return comm.scatterv(rooted.buffers.in, rooted.buffers.out, counts, rooted.root, options);
    };
  });
}

nb::object alltoallv(CommHandle& self, Any array, Any out, Any in_counts, Any out_counts,
                     Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const InOut buffers = call.operands.add_pair(array, out);
    return [buffers, sent = call.operands.to_counts(in_counts, "in_counts"),
            received = call.operands.to_counts(out_counts, "out_counts")](Communicator& comm,
                                                                          const Options& options) {
      return comm.alltoallv(buffers.in, buffers.out, sent, received, options);
    };
  });
}

nb::object alltoallv_dynamic(CommHandle& self, Any array, Any out, Any in_counts, Any out_counts,
                             Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    InOut buffers = call.operands.add_pair(array, out);
    if (const size_t units = call.operands.units(); units > 1) {
      const auto bytes = static_cast<uint32_t>(units * size_of(buffers.in.type()));
      buffers = {buffers.in.as_structs(bytes), buffers.out.as_structs(bytes)};
    }
    return [buffers, sent = call.operands.add(in_counts, "in_counts", Access::read),
            received = call.operands.add(out_counts, "out_counts", Access::write)](
               Communicator& comm, const Options& options) {
      return comm.alltoallv_dynamic(buffers.in, buffers.out, sent, received, options);
    };
  });
}

nb::object allreduce_rms_norm(CommHandle& self, Any array, Any residual, Any weight, Any out,
                              Any epsilon, Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const InOut buffers = call.operands.add_pair(array, out);
    const Buffer sums = call.operands.add(residual, "residual", Access::write);
    const Buffer factors = call.operands.add(weight, "weight", Access::read);
    call.operands.require_one_element();
    if (call.operands.units() > 1) throw_invalid("allreduce_rms_norm takes only real numbers");
    return [=, value = to_float(epsilon, "epsilon")](Communicator& comm, const Options& options) {
      return comm.allreduce_rms_norm(buffers.in, sums, factors, buffers.out, value, options);
    };
  });
}

nb::object allreduce_batch(CommHandle& self, Any arrays, Any op, Any scale, Any stream,
                           Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, op, scale}, [&](PendingCall& call) {
    std::vector<Buffer> buffers;
    for (const Any array : to_tuple(arrays, "arrays"))
      buffers.push_back(call.operands.add(array, {"arrays", buffers.size()}, Access::write));
    call.operands.require_one_element();
    return [buffers = std::move(buffers)](Communicator& comm, const Options& options) {
      return comm.allreduce_batch(buffers, options);
    };
  });
}

// Replica number `source`, if there is one, is only read.
std::vector<Replica> to_replicas(PendingCall& call, Any arrays, Any streams, int source = -1) {
  const nb::tuple items = to_tuple(arrays, "arrays");
  const nb::tuple own_streams = streams.is_none() ? nb::tuple() : to_tuple(streams, "streams");
  if (!streams.is_none() && own_streams.size() != items.size())
    throw_invalid("there are {} arrays, but {} streams", items.size(), own_streams.size());
  std::vector<Replica> replicas;
  for (size_t index = 0; index < items.size(); ++index) {
    const StreamView own =
        streams.is_none() ? StreamView() : to_stream(own_streams[index], "an entry of streams");
    if (own.is_set()) call.use_stream(own_streams[index]);
    const StreamView stream = own.is_set() ? own : call.options.stream;
    const Access access = std::cmp_equal(index, source) ? Access::read : Access::write;
    replicas.push_back(
        {call.operands.add(items[index], {"arrays", index}, access, stream), stream});
  }
  call.operands.require_one_element();
  return replicas;
}

nb::object allreduce_multi(CommHandle& self, Any arrays, Any streams, Any op, Any scale, Any stream,
                           Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout, op, scale}, [&](PendingCall& call) {
    return [replicas = to_replicas(call, arrays, streams)](Communicator& comm,
                                                           const Options& options) {
      return comm.allreduce_multi(replicas, options);
    };
  });
}

nb::object broadcast_multi(CommHandle& self, Any arrays, Any root, Any root_replica, Any streams,
                           Any stream, Any async_op, Any timeout) {
  return collective(self, {stream, async_op, timeout}, [&](PendingCall& call) {
    const int rank = to_int(root, "root");
    const int replica = to_int(root_replica, "root_replica");
    const int source = rank == self.rank() ? replica : -1;
    return [rank, replica, replicas = to_replicas(call, arrays, streams, source)](
               Communicator& comm, const Options& options) {
      return comm.broadcast_multi(replicas, rank, replica, options);
    };
  });
}

nb::object send(CommHandle& self, Any array, Any peer, Any tag, Any stream, Any async_op,
                Any timeout) {
  PendingCall call;
  call.read({stream, async_op, timeout});
  call.options.tag = to_int(tag, "tag");
  const Buffer in = call.operands.add(array, "array", Access::read);
  const int rank = to_int(peer, "peer");
  return call.run(self, [&](Communicator& comm, const Options& options) {
    return comm.send(in, rank, options);
  });
}

nb::object recv(CommHandle& self, Any array, Any peer, Any tag, Any stream, Any async_op,
                Any timeout) {
  PendingCall call;
  call.read({stream, async_op, timeout});
  call.options.tag = to_int(tag, "tag");
  const Buffer out = call.operands.add(array, "out", Access::write);
  const int rank = to_int(peer, "peer");
  call.only_receives = true;
  call.source = rank == any_source ? std::nullopt : std::optional(rank);
  return call.run(self, [&](Communicator& comm, const Options& options) {
    return comm.recv(out, rank, options);
  });
}

// `Message` is Send or Receive.
template <class Message>
std::vector<Message> to_messages(Operands& operands, Any list, const char* name, Access access) {
  std::vector<Message> messages;
  for (const Any item : to_tuple(list, name)) {
    const size_t fields = PyTuple_Check(item.ptr()) ? nb::len(nb::borrow<nb::tuple>(item)) : 0;
    if (fields != 2 && fields != 3)
      throw_invalid("{}[{}] must be (array, peer) or (array, peer, tag)", name, messages.size());
    const auto message = nb::borrow<nb::tuple>(item);
    messages.push_back({operands.add(message[0], {name, messages.size()}, access),
                        to_int(message[1], "peer"), fields == 3 ? to_int(message[2], "tag") : 0});
  }
  return messages;
}

nb::object exchange(CommHandle& self, Any sends, Any receives, Any stream, Any async_op,
                    Any timeout) {
  PendingCall call;
  call.read({stream, async_op, timeout});
  const auto outgoing = to_messages<Send>(call.operands, sends, "sends", Access::read);
  const auto incoming = to_messages<Receive>(call.operands, receives, "receives", Access::write);
  call.only_receives = outgoing.empty();
  if (outgoing.empty()) call.source.reset();
  return call.run(self, [&](Communicator& comm, const Options& options) {
    return comm.exchange(outgoing, incoming, options);
  });
}

// Defines methods with the keywords that all calls share. In `parameters`, {Array} and {Iterable}
// stand for their full names, and {compression} for that keyword.
class CallDefiner {
 public:
  explicit CallDefiner(CommunicatorClass& type) : type_(type) {}

  template <class Function, class... Arguments>
  void moving(const char* name, Function function, std::string_view parameters, const char* doc,
              const Arguments&... arguments) {
    const std::string signature = fmt::format(
        "def {}(self, {} stream: tutti._types.Stream | None = None, async_op: bool = False, "
        "timeout: tutti._types.Duration | None = None) -> Work",
        name,
        fmt::format(
            fmt::runtime(parameters), fmt::arg("Array", "tutti._types.Array"),
            fmt::arg("Iterable", "collections.abc.Iterable"),
            fmt::arg("compression", "compression: tutti._types.Compression | None = None")));
    type_.def(name, function, arguments..., optional_argument("stream"),
              argument("async_op") = false, optional_argument("timeout"),
              nb::sig(signature.c_str()), doc);
  }

  template <class Function, class... Arguments>
  void reducing(const char* name, Function function, std::string_view parameters, const char* doc,
                const Arguments&... arguments) {
    moving(name, function,
           fmt::format("{} op: tutti._types.Op = 'sum', scale: float | None = None,", parameters),
           doc, arguments..., argument("op") = "sum", optional_argument("scale"));
  }

 private:
  CommunicatorClass& type_;
};

}  // namespace

void define_calls(CommunicatorClass& communicator) {
  CallDefiner define(communicator);
  const auto array = argument("array");
  const auto arrays = argument("arrays");
  const auto out = argument("out");
  const auto root = argument("root");
  const auto counts = argument("counts");
  const auto peer = argument("peer");
  const auto compression = optional_argument("compression");
  const nb::kw_only keywords;

  define.reducing("allreduce", allreduce,
                  "array: {Array}, out: {Array} | None = None, *, {compression},",
                  "Reduces `array` over all ranks, into `out` or else in place.", array,
                  optional_argument("out"), keywords, compression);
  define.moving("broadcast", broadcast, "array: {Array}, root: int, *, {compression},",
                "Copies the root's `array` into every other rank's.\n\n"
                "The root's may be read-only, unless `compression` rounds it too.",
                array, root, keywords, compression);
  define.reducing("reduce", reduce, "array: {Array}, out: {Array} | None, root: int, *,",
                  "Reduces `array` over all ranks into the root's `out`. The others may pass None.",
                  array, out, root, keywords);
  define.moving("allgather", allgather, "array: {Array}, out: {Array}, *, {compression},",
                "Fills `out` with every rank's `array`, in rank order.\n\n"
                "In place, `array` is this rank's part of `out`.",
                array, out, keywords, compression);
  define.reducing("reduce_scatter", reduce_scatter,
                  "array: {Array}, out: {Array}, *, {compression},",
                  "Reduces `array` over all ranks, and gives part r of the result to rank r.\n\n"
                  "In place, `out` is this rank's part of `array`.",
                  array, out, keywords, compression);
  define.moving("gather", gather, "array: {Array}, out: {Array} | None, root: int, *,",
                "As `allgather`, but only into the root's `out`. The others may pass None.", array,
                out, root, keywords);
  define.moving("scatter", scatter, "array: {Array} | None, out: {Array}, root: int, *,",
                "Gives part r of the root's `array` to rank r. The others may pass None for it.",
                array, out, root, keywords);
  define.moving("alltoall", alltoall, "array: {Array}, out: {Array} | None = None, *,",
                "Part r of `array` goes to rank r, and part r of `out` comes from it.\n\n"
                "Without `out` it works in place.",
                array, optional_argument("out"), keywords);
  define.moving("barrier", barrier, "*,",
                "Done once every rank has made the call, or every rank's stream has reached it.",
                keywords);

  define.moving("allgatherv", allgatherv,
                "array: {Array}, out: {Array}, counts: {Iterable}[int], *, {compression},",
                "As `allgather`, with `counts[r]` elements from rank r.", array, out, counts,
                keywords, compression);
  define.reducing("reduce_scatterv", reduce_scatterv,
                  "array: {Array}, out: {Array}, counts: {Iterable}[int], *, {compression},",
                  "As `reduce_scatter`, with `counts[r]` elements for rank r.", array, out, counts,
                  keywords, compression);
  define.moving("gatherv", gatherv,
                "array: {Array}, out: {Array} | None, counts: {Iterable}[int], root: int, *,",
                "As `gather`, with `counts[r]` elements from rank r. All ranks pass the counts.",
                array, out, counts, root, keywords);
  define.moving("scatterv", scatterv,
                "array: {Array} | None, out: {Array}, counts: {Iterable}[int], root: int, *,",
                "As `scatter`, with `counts[r]` elements for rank r. All ranks pass the counts.",
                array, out, counts, root, keywords);
  define.moving(
      "alltoallv", alltoallv,
      "array: {Array}, out: {Array}, in_counts: {Iterable}[int], out_counts: {Iterable}[int], *,",
      "Sends `in_counts[r]` elements to rank r, and receives `out_counts[r]` from it.", array, out,
      argument("in_counts"), argument("out_counts"), keywords);

  define.moving(
      "alltoallv_dynamic", alltoallv_dynamic,
      "array: {Array}, out: {Array}, in_counts: {Array}, out_counts: {Array}, *,",
      "An `alltoallv` in which only the sender knows its counts.\n\n"
      "They are int64 arrays in the same kind of memory as the data, and the call writes "
      "`out_counts`. `array` and `out` are packed in rank order, and may have room to spare.",
      array, out, argument("in_counts"), argument("out_counts"), keywords);
  define.moving(
      "allreduce_rms_norm", allreduce_rms_norm,
      "array: {Array}, residual: {Array}, weight: {Array}, out: {Array}, epsilon: float, *,",
      "Adds the ranks' sum of `array` to `residual`, and puts the RMS norm of that in `out`.\n\n"
      "Rows are as long as `weight`. `out` may be `array`.",
      array, argument("residual"), argument("weight"), out, argument("epsilon"), keywords);

  define.reducing("allreduce_batch", allreduce_batch, "arrays: {Iterable}[{Array}], *,",
                  "Allreduces each array in place, fusing the small ones. All have one type.",
                  arrays, keywords);
  define.reducing(
      "allreduce_multi", allreduce_multi,
      "arrays: {Iterable}[{Array}], *, streams: {Iterable}[tutti._types.Stream | None] | None = "
      "None,",
      "Reduces all arrays of all ranks into every one of them.\n\n"
      "They are replicas, as when one rank drives several GPUs. Each may have its own stream.",
      arrays, keywords, optional_argument("streams"));
  define.moving("broadcast_multi", broadcast_multi,
                "arrays: {Iterable}[{Array}], root: int, root_replica: int, *, streams: "
                "{Iterable}[tutti._types.Stream | None] | None = None,",
                "Copies the root's `arrays[root_replica]` into every array of every rank.", arrays,
                root, argument("root_replica"), keywords, optional_argument("streams"));

  define.moving("send", send, "array: {Array}, peer: int, *, tag: int = 0,",
                "Matches the peer's first pending `recv` with this tag, of the same type and size."
                "\n\nIt may wait until that receive is posted.",
                array, peer, keywords, argument("tag") = 0);
  define.moving("recv", recv, "out: {Array}, peer: int, *, tag: int = 0,",
                "Receives into `out`.\n\n"
                "For host memory `peer` may be `ANY_SOURCE`; `Work.source` then tells who sent.",
                out, peer, keywords, argument("tag") = 0);
  define.moving(
      "exchange", exchange,
      "sends: {Iterable}[tutti._types.Message], receives: {Iterable}[tutti._types.Message], *,",
      "Sends and receives that progress together, so that their order cannot deadlock.\n\n"
      "Each is `(array, peer)` or `(array, peer, tag)`.",
      argument("sends"), argument("receives"), keywords);
}

}  // namespace tutti::python
