#include "sparse.h"

#include <c10/util/hash.h>

#include <numeric>

#include "operands.h"

namespace tutti::pytorch {
namespace {

// Concatenates all ranks' `own`, of which rank r's has `rows[r]` rows.
at::Tensor gather_rows(Communicator& comm, const at::Tensor& own, const std::vector<int64_t>& rows,
                       const Options& options) {
  std::vector<int64_t> sizes = own.sizes().vec();
  sizes[0] = std::accumulate(rows.begin(), rows.end(), int64_t{0});
  at::Tensor all = at::empty(sizes, own.options());
  Operands operands(c10::kCPU);
  const Buffer in = operands.read(own);
  operands.begin();
  comm.allgatherv(in, operands.write(all), counts_of(all, rows, comm.size()), options);
  return all;
}

}  // namespace

void sum_sparse(Communicator& comm, const at::Tensor& tensor, std::chrono::milliseconds timeout) {
  const at::NoGradGuard plain;
  const Options options{.timeout = timeout};
  const at::Tensor own = tensor.coalesce().cpu();

  struct Summary {
    size_t shape;  // A hash.
    int64_t entries;
  };
  const std::array<Summary, 1> summary{
      {{c10::get_hash(own.sizes().vec(), own.sparse_dim()), own._nnz()}}};
  std::vector<Summary> summaries(comm.size());
  comm.allgather(summary, summaries, options);
  std::vector<int64_t> rows;
  for (const auto& [shape, entries] : summaries) {
    TORCH_CHECK_VALUE(shape == summary[0].shape, "tutti: the sparse tensor of rank ", rows.size(),
                      " of the group differs in shape from this rank's, which is ", own.sizes());
    rows.push_back(entries);
  }

  const at::Tensor indices = gather_rows(comm, own._indices().t(), rows, options).t();
  const at::Tensor values = gather_rows(comm, own._values(), rows, options);
  tensor.copy_(
      at::_sparse_coo_tensor_unsafe(indices, values, own.sizes(), own.options()).coalesce());
}

}  // namespace tutti::pytorch
