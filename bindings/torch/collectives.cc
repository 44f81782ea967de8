// Maps c10d's collectives to tutti's.
//
// A host call reaches the library only when its turn comes. So the usual mistakes are caught here,
// where even an async call can raise at once.

#include "backend.h"
#include "sparse.h"

namespace tutti::pytorch {
namespace {

using c10d::OpType;

template <class T>
const T& single_of(const std::vector<T>& list) {
  TORCH_CHECK_VALUE(list.size() == 1, "tutti: a call takes one tensor a rank, not ", list.size());
  return list[0];
}

const at::Tensor& first_of(const Tensors& tensors) {
  TORCH_CHECK_VALUE(!tensors.empty(), "tutti: the list of tensors is empty");
  return tensors[0];
}

Tensors joined(const Backend::Lists& lists) {
  Tensors all;
  for (const Tensors& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

void check_length(const Tensors& list, size_t length) {
  TORCH_CHECK_VALUE(list.size() == length, "tutti: a list has ", list.size(), " tensors, not ",
                    length);
}

int root_of(int64_t root, int ranks) {
  if (root >= 0 && root < ranks) return static_cast<int>(root);
  throw Error(ErrorCode::invalid_argument,
              c10::str("root is ", root, ", but the ranks are 0 to ", ranks - 1));
}

void check_holds(const Buffer& whole, const Buffer& part, int ranks) {
  if (whole.type() == part.type() && whole.count() == part.count() * ranks) return;
  throw Error(
      ErrorCode::invalid_argument,
      c10::str(name(whole.type()), " x ", whole.count(), " does not hold ", name(part.type()),
               " x ", part.count(), " once for each of ", ranks, " ranks"));
}

bool are_equal(const std::vector<size_t>& counts) {
  return std::adjacent_find(counts.begin(), counts.end(), std::not_equal_to()) == counts.end();
}

// The root's list of a gather or scatter.
const Tensors& parts(const Backend::Lists& lists, int ranks) {
  check_length(single_of(lists), ranks);
  TORCH_CHECK_VALUE(are_equal(counts_of(lists[0])),
                    "tutti: the tensors of the list differ in size");
  return lists[0];
}

}  // namespace

// The first of `inputs` gives the device and the type, so every rank must have it.
template <class Opts>
Backend::WorkPtr Backend::collective(OpType type, const char* title, const Tensors& inputs,
                                     Tensors outputs, const Opts& opts, const Body& body,
                                     const DeviceRoute& route) {
  const c10::Device device = inputs.empty() ? c10::Device(c10::kCPU) : inputs[0].device();
  return launch_collective(
      {type, title, device, inputs, std::move(outputs), opts.timeout, opts.asyncOp}, route,
      [&](Request& request) {
        request.options().subtype = subtype_of(first_of(inputs));
        body(request);
      });
}

// An alltoallv may run as sends and receives, so it also connects to each peer.
Backend::DeviceRoute Backend::pairwise_route() const {
  DeviceRoute route;
  for (int peer = 0; peer < size_; ++peer) route.peers.push_back(peer);
  return route;
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  const auto body = [&](Request& r) {
    const at::Tensor& tensor = single_of(tensors);
    const int root = root_of(opts.rootRank, size_);
    const Buffer buffer = root == rank_ ? r.operands().read(tensor) : r.operands().write(tensor);
    r.add([=](auto& comm, const auto& options) { return comm.broadcast(buffer, root, options); });
  };
  return collective(OpType::BROADCAST, "tutti:broadcast", tensors, tensors, opts, body, {});
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (tensors.size() == 1 && tensors[0].is_sparse()) {
    const auto body = [&](Request& r) {
      TORCH_CHECK_VALUE(opts.reduceOp == c10d::ReduceOp::SUM,
                        "tutti: sparse tensors can only be summed");
      r.add([tensor = &r.operands().hold(tensors[0])](auto& comm, const auto& options) {
        sum_sparse(comm, *tensor, options.timeout);
        return tutti::Work();
      });
    };
    return collective(OpType::_ALLREDUCE_SPARSE, "tutti:sparse_all_reduce", tensors, tensors, opts,
                      body, {.peers = {}, .always_blocks = true});
  }
  const auto body = [&](Request& r) {
    set_reduction(r.options(), opts.reduceOp, single_of(tensors));
    const Buffer buffer = r.operands().update(tensors[0]);
    r.add([=](auto& comm, const auto& options) { return comm.allreduce(buffer, options); });
  };
  return collective(OpType::ALLREDUCE, "tutti:all_reduce", tensors, tensors, opts, body, {});
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& opts) {
  const auto body = [&](Request& r) {
    // One batch for each run of consecutive tensors with the same dtype.
    for (size_t next = 0; next < tensors.size();) {
      const at::Tensor& first = tensors[next];
      set_reduction(r.options(), opts.reduceOp, first);
      std::vector<Buffer> buffers;
      for (; next < tensors.size() && tensors[next].dtype() == first.dtype(); ++next)
        buffers.push_back(r.operands().update(tensors[next]));
      r.add(
          [=](auto& comm, const auto& options) { return comm.allreduce_batch(buffers, options); });
    }
  };
  return collective(OpType::ALLREDUCE_COALESCED, "tutti:all_reduce", tensors, tensors, opts, body,
                    {});
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  const auto body = [&](Request& r) {
    const at::Tensor& tensor = single_of(tensors);
    const int root = root_of(opts.rootRank, size_);
    set_reduction(r.options(), opts.reduceOp, tensor);
    const Buffer buffer = root == rank_ ? r.operands().update(tensor) : r.operands().read(tensor);
    r.add([=](auto& comm, const auto& options) {
      return comm.reduce(buffer, buffer, root, options);
    });
  };
  return collective(OpType::REDUCE, "tutti:reduce", tensors, tensors, opts, body, {});
}

Backend::WorkPtr Backend::allgather(Lists& outs, Tensors& ins, const c10d::AllgatherOptions& opts) {
  const auto body = [&](Request& r) {
    const at::Tensor& in = single_of(ins);
    check_length(single_of(outs), size_);
    const Buffer own = r.operands().read(in);
    const Buffer all = r.operands().write(outs[0], in);
    const std::vector<size_t> counts = counts_of(outs[0]);
    if (!are_equal(counts)) {
      return r.add([=](auto& comm, const auto& options) {
        return comm.allgatherv(own, all, counts, options);
      });
    }
    check_holds(all, own, size_);
    r.add([=](auto& comm, const auto& options) { return comm.allgather(own, all, options); });
    if (in.is_cpu()) return;
    // gloo's future holds the list, but NCCL's holds one stacked tensor, which DDP's hooks index.
    std::vector<int64_t> stacked = outs[0][0].sizes().vec();
    stacked.insert(stacked.begin(), size_);
    r.set_future_value({r.operands().last_flattened().view(stacked)});
  };
  return collective(OpType::ALLGATHER, "tutti:all_gather", ins, joined(outs), opts, body, {});
}

Backend::WorkPtr Backend::_allgather_base(at::Tensor& out, at::Tensor& in,
                                          const c10d::AllgatherOptions& opts) {
  Tensors outs{out};
  Tensors ins{in};
  return allgather_into_tensor_coalesced(outs, ins, opts);
}

// `outs[r][i]` gets rank r's `ins[i]`.
Backend::WorkPtr Backend::allgather_coalesced(Lists& outs, Tensors& ins,
                                              const c10d::AllgatherOptions& opts) {
  const Tensors outputs = joined(outs);
  const auto body = [&](Request& r) {
    for (const Tensors& list : outs) {
      TORCH_CHECK_VALUE(counts_of(list) == counts_of(ins),
                        "tutti: the sizes of an output list are not those of the inputs");
    }
    const Buffer own = r.operands().read(ins, ins[0]);
    const Buffer all = r.operands().write(outputs, ins[0]);
    check_holds(all, own, size_);
    r.add([=](auto& comm, const auto& options) { return comm.allgather(own, all, options); });
  };
  return collective(OpType::ALLGATHER_COALESCED, "tutti:all_gather", ins, outputs, opts, body, {});
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                                          const c10d::AllgatherOptions& opts) {
  const auto body = [&](Request& r) {
    check_length(outs, ins.size());
    for (size_t i = 0; i < ins.size(); ++i) {
      const Buffer own = r.operands().read(ins[i]);
      const Buffer all = r.operands().write(outs[i]);
      check_holds(all, own, size_);
      r.add([own, all, subtype = subtype_of(ins[i])](auto& comm, tutti::Options options) {
        options.subtype = subtype;
        return comm.allgather(own, all, options);
      });
    }
  };
  return collective(OpType::_ALLGATHER_BASE, "tutti:all_gather", ins, outs, opts, body, {});
}

Backend::WorkPtr Backend::gather(Lists& outs, Tensors& ins, const c10d::GatherOptions& opts) {
  const auto body = [&](Request& r) {
    const int root = root_of(opts.rootRank, size_);
    const Buffer own = r.operands().read(single_of(ins));
    const Buffer all = root == rank_ ? r.operands().write(parts(outs, size_), ins[0]) : own;
    if (root == rank_) check_holds(all, own, size_);
    r.add([=](auto& comm, const auto& options) { return comm.gather(own, all, root, options); });
  };
  return collective(OpType::GATHER, "tutti:gather", ins, joined(outs), opts, body, {});
}

Backend::WorkPtr Backend::gather_into_tensor(at::Tensor& out, at::Tensor& in,
                                             const c10d::GatherOptions& opts) {
  const auto body = [&](Request& r) {
    const int root = root_of(opts.rootRank, size_);
    const Buffer own = r.operands().read(in);
    const Buffer all = root == rank_ ? r.operands().write(out) : own;
    if (root == rank_) check_holds(all, own, size_);
    r.add([=](auto& comm, const auto& options) { return comm.gather(own, all, root, options); });
  };
  return collective(OpType::GATHER, "tutti:gather", {in},
                    opts.rootRank == rank_ ? Tensors{out} : Tensors(), opts, body, {});
}

Backend::WorkPtr Backend::scatter(Tensors& outs, Lists& ins, const c10d::ScatterOptions& opts) {
  const auto body = [&](Request& r) {
    const int root = root_of(opts.rootRank, size_);
    const Buffer own = r.operands().write(single_of(outs));
    const Buffer all = root == rank_ ? r.operands().read(parts(ins, size_), outs[0]) : own;
    if (root == rank_) check_holds(all, own, size_);
    r.add([=](auto& comm, const auto& options) { return comm.scatter(all, own, root, options); });
  };
  return collective(OpType::SCATTER, "tutti:scatter", outs, outs, opts, body, {});
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outs, Lists& ins,
                                         const c10d::ReduceScatterOptions& opts) {
  const auto body = [&](Request& r) {
    const at::Tensor& out = single_of(outs);
    check_length(single_of(ins), size_);
    set_reduction(r.options(), opts.reduceOp, out);
    const Buffer all = r.operands().read(ins[0], out);
    const Buffer own = r.operands().write(out);
    const std::vector<size_t> counts = counts_of(ins[0]);
    if (are_equal(counts)) check_holds(all, own, size_);
    r.add([=](auto& comm, const auto& options) {
      return are_equal(counts) ? comm.reduce_scatter(all, own, options)
                               : comm.reduce_scatterv(all, own, counts, options);
    });
  };
  return collective(OpType::REDUCE_SCATTER, "tutti:reduce_scatter", outs, outs, opts, body, {});
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                                               const c10d::ReduceScatterOptions& opts) {
  Tensors outs{out};
  Tensors ins{in};
  return reduce_scatter_tensor_coalesced(outs, ins, opts);
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                                          const c10d::ReduceScatterOptions& opts) {
  const auto body = [&](Request& r) {
    check_length(outs, ins.size());
    for (size_t i = 0; i < ins.size(); ++i) {
      set_reduction(r.options(), opts.reduceOp, ins[i]);
      const Buffer all = r.operands().read(ins[i]);
      const Buffer own = r.operands().write(outs[i]);
      check_holds(all, own, size_);
      r.add(
          [=](auto& comm, const auto& options) { return comm.reduce_scatter(all, own, options); });
    }
  };
  return collective(OpType::_REDUCE_SCATTER_BASE, "tutti:reduce_scatter", ins, outs, opts, body,
                    {});
}

// A rank that gives no splits cannot know whether the others do, so the host always takes the call
// with counts. On a device that one is slower and harder to capture, so there the ranks must agree.
Backend::WorkPtr Backend::alltoall_base(at::Tensor& out, at::Tensor& in, SplitSizes& out_rows,
                                        SplitSizes& in_rows, const c10d::AllToAllOptions& opts) {
  const bool is_even = out_rows.empty() && in_rows.empty() && !in.is_cpu();
  const auto body = [&](Request& r) {
    const std::vector<size_t> in_counts = counts_of(in, in_rows, size_);
    const std::vector<size_t> out_counts = counts_of(out, out_rows, size_);
    const Buffer from = r.operands().read(in);
    const Buffer to = r.operands().write(out);
    r.add([=](auto& comm, const auto& options) {
      return is_even ? comm.alltoall(from, to, options)
                     : comm.alltoallv(from, to, in_counts, out_counts, options);
    });
  };
  return collective(OpType::ALLTOALL_BASE, "tutti:all_to_all", {in}, {out}, opts, body,
                    is_even ? DeviceRoute() : pairwise_route());
}

Backend::WorkPtr Backend::alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& opts) {
  const auto body = [&](Request& r) {
    check_length(ins, size_);
    check_length(outs, size_);
    const Buffer from = r.operands().read(ins, ins[0]);
    const Buffer to = r.operands().write(outs, ins[0]);
    r.add([from, to, in_counts = counts_of(ins), out_counts = counts_of(outs)](
              auto& comm, const auto& options) {
      return comm.alltoallv(from, to, in_counts, out_counts, options);
    });
  };
  return collective(OpType::ALLTOALL, "tutti:all_to_all", ins, outs, opts, body, pairwise_route());
}

// Runs on the host, after this rank's earlier collectives of both kinds.
Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  if (opts.device && opts.device->is_cuda() && handle()->has_device_order())
    return barrier_among_device_calls(opts);
  const auto body = [&](Request& r) {
    r.add([group = &r.handle(), earlier = last_on_device()](auto& comm, const auto& options) {
      earlier.wait();
      comm.barrier(options);
      group->check();
      return tutti::Work();
    });
  };
  return launch_collective(
      {OpType::BARRIER, "tutti:barrier", c10::kCPU, {}, {}, opts.timeout, opts.asyncOp}, {}, body);
}

// Another thread may be making host calls, so this barrier must not hold up their queue.
Backend::WorkPtr Backend::barrier_among_device_calls(const c10d::BarrierOptions& opts) try {
  const Request::Ptr whole = make_request(
      {OpType::BARRIER, "tutti:barrier", c10::kCPU, {}, {}, opts.timeout, true, ++sequence_});
  CommHandle& group = whole->handle();
  const tutti::Work arrived =
      group.comm(Order::device)->barrier({.async = true, .timeout = whole->options().timeout});
  std::vector<Request::Ptr> parts(3);
  for (Request::Ptr& part : parts)
    part = make_request({OpType::BARRIER, nullptr, c10::kCPU, {}, {}});
  parts[0]->start_watching(last_on_device(), CommHandle::Kind::device_collective);
  parts[1]->start_watching(arrived, CommHandle::Kind::device_collective);
  parts[2]->add([&group](auto&, const auto&) {
    group.check();
    return tutti::Work();
  });
  parts[2]->start_collective();
  on_started(whole);
  whole->start_joining(std::move(parts));
  if (!opts.asyncOp) whole->wait(kNoTimeout);
  return whole;
} catch (const Error& error) {
  handle()->report(error);
}

// Any barrier names all the late ranks, on every rank.
void Backend::monitoredBarrier(const c10d::BarrierOptions& opts, bool /*wait_all_ranks*/) {
  const std::shared_ptr<CommHandle> group = handle();
  const milliseconds timeout =
      opts.timeout == c10d::kUnsetTimeout ? options_->timeout : std::max(opts.timeout, 1ms);
  if (!group->wait_for_queue(timeout)) {
    group->report(Error(ErrorCode::timeout, c10::str("a call before monitored_barrier is not done "
                                                     "after ",
                                                     timeout.count(), " ms")));
  }
  barrier({.device_ids = {}, .timeout = timeout, .device = {}, .asyncOp = false});
}

}  // namespace tutti::pytorch
