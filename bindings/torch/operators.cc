// The calls that c10d lacks, for tutti_torch.ops and tutti_torch.ddp. Those check what a call's
// shapes must be, so that torch.compile sees the same errors.

#include "backend.h"

namespace tutti::pytorch {
namespace {

// As plain structs, so that counts are of rows.
Buffer as_rows(const Buffer& buffer, const at::Tensor& tensor) {
  const int64_t row_bytes = c10::multiply_integers(tensor.sizes().slice(1)) * tensor.element_size();
  TORCH_CHECK_VALUE(row_bytes > 0 && row_bytes <= UINT32_MAX, "tutti: a row has ", row_bytes,
                    " bytes, but must have from 1 to 2^32 - 1");
  return buffer.as_structs(static_cast<uint32_t>(row_bytes));
}

}  // namespace

Backend::WorkPtr Backend::launch_operator(const char* title, const at::Tensor& in, Tensors outputs,
                                          bool async, const Body& body) {
  return launch_collective({c10d::OpType::UNKNOWN,
                            title,
                            in.device(),
                            {in},
                            std::move(outputs),
                            c10d::kUnsetTimeout,
                            async},
                           {}, body);
}

Backend::WorkPtr Backend::allreduce_rms_norm(const at::Tensor& in, const at::Tensor& residual,
                                             const at::Tensor& weight, const at::Tensor& out,
                                             float epsilon) {
  return launch_operator("tutti:allreduce_rms_norm", in, {out, residual}, false, [&](Request& r) {
    Operands& operands = r.operands();
    r.add([from = operands.read(in), sums = operands.update(residual),
           factors = operands.read(weight), to = operands.write(out),
           epsilon](auto& comm, const auto& options) {
      return comm.allreduce_rms_norm(from, sums, factors, to, epsilon, options);
    });
  });
}

Backend::WorkPtr Backend::alltoallv_dynamic(const at::Tensor& in, const at::Tensor& out,
                                            const at::Tensor& in_counts,
                                            const at::Tensor& out_counts) {
  return launch_operator("tutti:alltoallv_dynamic", in, {out, out_counts}, false, [&](Request& r) {
    Operands& operands = r.operands();
    r.options().subtype = 1 + static_cast<uint16_t>(in.scalar_type());
    r.add([from = as_rows(operands.read(in), in), to = as_rows(operands.update(out), out),
           sent = operands.read(in_counts),
           received = operands.write(out_counts)](auto& comm, const auto& options) {
      return comm.alltoallv_dynamic(from, to, sent, received, options);
    });
  });
}

Backend::WorkPtr Backend::compressed_allreduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                                               Compression format, bool async) {
  return launch_operator("tutti:all_reduce", tensor, {tensor}, async, [&](Request& r) {
    set_reduction(r.options(), op, tensor);
    r.options().compression = format;
    r.add([buffer = r.operands().update(tensor)](auto& comm, const auto& options) {
      return comm.allreduce(buffer, options);
    });
  });
}

Backend::WorkPtr Backend::compressed_reduce_scatter(const at::Tensor& in, const at::Tensor& out,
                                                    const std::vector<size_t>& counts,
                                                    const c10d::ReduceOp& op, Compression format,
                                                    bool async) {
  return launch_operator("tutti:reduce_scatter", in, {out}, async, [&](Request& r) {
    set_reduction(r.options(), op, in);
    r.options().compression = format;
    r.add([all = r.operands().read(in), own = r.operands().write(out), counts](
              auto& comm, const auto& options) {
      return counts.empty() ? comm.reduce_scatter(all, own, options)
                            : comm.reduce_scatterv(all, own, counts, options);
    });
  });
}

Backend::WorkPtr Backend::compressed_allgather(const at::Tensor& in, const at::Tensor& out,
                                               const std::vector<size_t>& counts,
                                               Compression format, bool async) {
  return launch_operator("tutti:all_gather", in, {out}, async, [&](Request& r) {
    r.options().compression = format;
    r.add([own = r.operands().read(in), all = r.operands().write(out), counts](
              auto& comm, const auto& options) {
      return counts.empty() ? comm.allgather(own, all, options)
                            : comm.allgatherv(own, all, counts, options);
    });
  });
}

Backend::WorkPtr Backend::compressed_broadcast(const at::Tensor& tensor, int root,
                                               Compression format) {
  return launch_operator("tutti:broadcast", tensor, {tensor}, false, [&](Request& r) {
    r.options().compression = format;
    r.add([buffer = r.operands().update(tensor), root](auto& comm, const auto& options) {
      return comm.broadcast(buffer, root, options);
    });
  });
}

}  // namespace tutti::pytorch
