// Maps c10d's collectives to tutti's.

#include <numeric>

#include "backend.h"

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

void check_length(const Tensors& list, size_t length) {
  TORCH_CHECK_VALUE(list.size() == length, "tutti: a list has ", list.size(), " tensors, not ",
                    length);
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

// Uses up one sequence number, through a broadcast with an invalid root. A call that this binding
// rejects must do so, or this rank's next call would pair with the other ranks' current one.
void skip_call(Communicator& comm) {
  try {
    comm.broadcast({static_cast<float*>(nullptr), 0}, -1);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::invalid_argument) throw;
  }
}

}  // namespace

template <class Opts>
Backend::WorkPtr Backend::collective(OpType type, const char* title, const at::Tensor& first,
                                     Tensors outputs, const Opts& opts,
                                     const std::function<void(Context&)>& body) {
  const bool async = opts.asyncOp && !(first.is_cpu() && Request::is_in_callback());
  // An alltoallv may run as sends and receives, so it also connects to each peer.
  std::vector<int> peers(type == OpType::ALLTOALL ? size_ + 1 : 1);
  std::iota(peers.begin(), peers.end(), kAllRanks);
  WorkPtr work = launch({type, title, first.device(), std::move(outputs), opts.timeout, async},
                        [&](Context& context) {
                          try {
                            with_first_connect(context, peers, [&] { body(context); });
                          } catch (const c10::Error&) {
                            skip_call(context.comm);
                            throw;
                          }
                        });
  const std::lock_guard lock(mutex_);
  if (const auto batch = batches_.find(std::this_thread::get_id()); batch != batches_.end())
    batch->second.collectives.push_back(c10::static_intrusive_pointer_cast<Request>(work));
  return work;
}

Backend::WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  const at::Tensor& tensor = single_of(tensors);
  const int root = static_cast<int>(opts.rootRank);
  return collective(OpType::BROADCAST, "tutti:broadcast", tensor, tensors, opts, [&](Context& c) {
    const Buffer buffer = root == rank_ ? c.operands.read(tensor) : c.operands.write(tensor);
    c.request.add(c.comm.broadcast(buffer, root, c.options));
  });
}

Backend::WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const at::Tensor& tensor = single_of(tensors);
  return collective(OpType::ALLREDUCE, "tutti:all_reduce", tensor, tensors, opts, [&](Context& c) {
    c.request.add(c.comm.allreduce(c.operands.update(tensor),
                                   reduction_options(c.options, opts.reduceOp, tensor)));
  });
}

Backend::WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                              const c10d::AllreduceCoalescedOptions& opts) {
  return collective(
      OpType::ALLREDUCE_COALESCED, "tutti:all_reduce", first_of(tensors), tensors, opts,
      [&](Context& c) {
        // One batch for each run of consecutive tensors with the same dtype.
        for (size_t next = 0; next < tensors.size();) {
          const at::Tensor& first = tensors[next];
          std::vector<Buffer> buffers;
          for (; next < tensors.size() && tensors[next].dtype() == first.dtype(); ++next)
            buffers.push_back(c.operands.update(tensors[next]));
          c.request.add(
              c.comm.allreduce_batch(buffers, reduction_options(c.options, opts.reduceOp, first)));
        }
      });
}

Backend::WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  const at::Tensor& tensor = single_of(tensors);
  const int root = static_cast<int>(opts.rootRank);
  return collective(OpType::REDUCE, "tutti:reduce", tensor, tensors, opts, [&](Context& c) {
    const Buffer buffer = root == rank_ ? c.operands.update(tensor) : c.operands.read(tensor);
    c.request.add(
        c.comm.reduce(buffer, buffer, root, reduction_options(c.options, opts.reduceOp, tensor)));
  });
}

Backend::WorkPtr Backend::allgather(Lists& outs, Tensors& ins, const c10d::AllgatherOptions& opts) {
  const at::Tensor& in = single_of(ins);
  return collective(
      OpType::ALLGATHER, "tutti:all_gather", in, single_of(outs), opts, [&](Context& c) {
        check_length(outs[0], size_);
        const Buffer own = c.operands.read(in);
        const Buffer all = c.operands.write(outs[0], in);
        const std::vector<size_t> counts = counts_of(outs[0]);
        c.request.add(are_equal(counts) ? c.comm.allgather(own, all, c.options)
                                        : c.comm.allgatherv(own, all, counts, c.options));
      });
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
  Tensors all;
  for (const Tensors& list : outs) all.insert(all.end(), list.begin(), list.end());
  const at::Tensor& first = first_of(ins);
  return collective(
      OpType::ALLGATHER_COALESCED, "tutti:all_gather", first, all, opts, [&](Context& c) {
        for (const Tensors& list : outs) {
          TORCH_CHECK_VALUE(counts_of(list) == counts_of(ins),
                            "tutti: the sizes of an output list are not those of the inputs");
        }
        c.request.add(
            c.comm.allgather(c.operands.read(ins, first), c.operands.write(all, first), c.options));
      });
}

Backend::WorkPtr Backend::allgather_into_tensor_coalesced(Tensors& outs, Tensors& ins,
                                                          const c10d::AllgatherOptions& opts) {
  return collective(
      OpType::_ALLGATHER_BASE, "tutti:all_gather", first_of(ins), outs, opts, [&](Context& c) {
        check_length(outs, ins.size());
        for (size_t i = 0; i < ins.size(); ++i) {
          c.request.add(
              c.comm.allgather(c.operands.read(ins[i]), c.operands.write(outs[i]), c.options));
        }
      });
}

Backend::WorkPtr Backend::gather(Lists& outs, Tensors& ins, const c10d::GatherOptions& opts) {
  const at::Tensor& in = single_of(ins);
  const int root = static_cast<int>(opts.rootRank);
  return collective(OpType::GATHER, "tutti:gather", in, outs.empty() ? Tensors() : outs[0], opts,
                    [&](Context& c) {
                      const Buffer own = c.operands.read(in);
                      const Buffer all =
                          root == rank_ ? c.operands.write(parts(outs, size_), in) : own;
                      c.request.add(c.comm.gather(own, all, root, c.options));
                    });
}

Backend::WorkPtr Backend::scatter(Tensors& outs, Lists& ins, const c10d::ScatterOptions& opts) {
  const at::Tensor& out = single_of(outs);
  const int root = static_cast<int>(opts.rootRank);
  return collective(OpType::SCATTER, "tutti:scatter", out, outs, opts, [&](Context& c) {
    const Buffer own = c.operands.write(out);
    const Buffer all = root == rank_ ? c.operands.read(parts(ins, size_), out) : own;
    c.request.add(c.comm.scatter(all, own, root, c.options));
  });
}

Backend::WorkPtr Backend::reduce_scatter(Tensors& outs, Lists& ins,
                                         const c10d::ReduceScatterOptions& opts) {
  const at::Tensor& out = single_of(outs);
  return collective(
      OpType::REDUCE_SCATTER, "tutti:reduce_scatter", out, outs, opts, [&](Context& c) {
        check_length(single_of(ins), size_);
        const Buffer all = c.operands.read(ins[0], out);
        const Buffer own = c.operands.write(out);
        const std::vector<size_t> counts = counts_of(ins[0]);
        const tutti::Options options = reduction_options(c.options, opts.reduceOp, out);
        c.request.add(are_equal(counts) ? c.comm.reduce_scatter(all, own, options)
                                        : c.comm.reduce_scatterv(all, own, counts, options));
      });
}

Backend::WorkPtr Backend::_reduce_scatter_base(at::Tensor& out, at::Tensor& in,
                                               const c10d::ReduceScatterOptions& opts) {
  Tensors outs{out};
  Tensors ins{in};
  return reduce_scatter_tensor_coalesced(outs, ins, opts);
}

Backend::WorkPtr Backend::reduce_scatter_tensor_coalesced(Tensors& outs, Tensors& ins,
                                                          const c10d::ReduceScatterOptions& opts) {
  return collective(
      OpType::_REDUCE_SCATTER_BASE, "tutti:reduce_scatter", first_of(ins), outs, opts,
      [&](Context& c) {
        check_length(outs, ins.size());
        for (size_t i = 0; i < ins.size(); ++i) {
          c.request.add(c.comm.reduce_scatter(c.operands.read(ins[i]), c.operands.write(outs[i]),
                                              reduction_options(c.options, opts.reduceOp, ins[i])));
        }
      });
}

Backend::WorkPtr Backend::alltoall_base(at::Tensor& out, at::Tensor& in, SplitSizes& out_rows,
                                        SplitSizes& in_rows, const c10d::AllToAllOptions& opts) {
  const bool even = out_rows.empty() && in_rows.empty();
  return collective(
      even ? OpType::ALLTOALL_BASE : OpType::ALLTOALL, "tutti:all_to_all", in, {out}, opts,
      [&](Context& c) {
        const std::vector<size_t> in_counts = counts_of(in, in_rows, size_);
        const std::vector<size_t> out_counts = counts_of(out, out_rows, size_);
        const Buffer from = c.operands.read(in);
        const Buffer to = c.operands.write(out);
        c.request.add(even ? c.comm.alltoall(from, to, c.options)
                           : c.comm.alltoallv(from, to, in_counts, out_counts, c.options));
      });
}

Backend::WorkPtr Backend::alltoall(Tensors& outs, Tensors& ins, const c10d::AllToAllOptions& opts) {
  const at::Tensor& first = first_of(ins);
  return collective(OpType::ALLTOALL, "tutti:all_to_all", first, outs, opts, [&](Context& c) {
    c.request.add(c.comm.alltoallv(c.operands.read(ins, first), c.operands.write(outs, first),
                                   counts_of(ins), counts_of(outs), c.options));
  });
}

// Runs on the host. It also waits for this rank's device calls, so that it reports their errors.
Backend::WorkPtr Backend::barrier(const c10d::BarrierOptions& opts) {
  return collective(OpType::BARRIER, "tutti:barrier", at::empty({0}), {}, opts, [&](Context& c) {
    c.request.add(c.comm.barrier(c.options));
    const std::lock_guard lock(mutex_);
    c.request.add(last_on_device_);
  });
}

}  // namespace tutti::pytorch
