#include "benchmarks/plain_calls.h"

namespace tutti::bench {
namespace {

class PlainCalls final : public Backend {
 public:
  PlainCalls(std::unique_ptr<Backend> library, Machine& machine, const Flags& flags)
      : library_(std::move(library)), machine_(machine), flags_(flags) {}

  std::string version() const override { return library_->version(); }
  std::byte* allocate(size_t bytes) override { return library_->allocate(bytes); }

  std::vector<Variant> variants(const Case& row) override {
    if (row.kind == Kind::allreduce_rms_norm) return with_norm(row);
    if (row.kind == Kind::alltoallv_dynamic) return with_counts(row);
    return variants_as(row.kind, row);
  }

 private:
  std::vector<Variant> variants_as(Kind kind, Case row) {
    row.kind = kind;
    row.compression = Compression::none;
    return library_->variants(row);
  }

  std::vector<Variant> with_norm(const Case& row) {
    Case in_place = row;
    in_place.in_place = true;
    in_place.outs = row.ins;
    std::vector<Variant> all = variants_as(Kind::allreduce, in_place);
    for (Variant& variant : all) {
      variant.run = [this, row, allreduce = variant.run] {
        allreduce();
        machine_.normalize({row.type, row.count / row.row_length, row.row_length, Case::kEpsilon,
                            row.ins[0], static_cast<std::byte*>(row.residual().data()),
                            static_cast<std::byte*>(row.weight().data()), row.outs[0]});
      };
    }
    return all;
  }

  std::vector<Variant> with_counts(const Case& row) {
    Case counts{Kind::alltoall, DataType::i64, Op::sum, 0, row.rank, row.ranks, 1};
    counts.ins = {static_cast<std::byte*>(row.in_counts().data())};
    counts.outs = {static_cast<std::byte*>(row.out_counts().data())};
    counts.stream = row.stream;
    const std::vector<Variant> exchanges = library_->variants(counts);
    if (exchanges.empty() || flags_.graph) return {};
    std::vector<Variant> all = variants_as(Kind::alltoallv, row);
    for (Variant& variant : all) {
      variant.run = [this, counts, exchange = exchanges[0].run, alltoallv = variant.run] {
        exchange();
        machine_.read(counts.outs[0], counts.out().bytes());
        alltoallv();
      };
    }
    return all;
  }

  std::unique_ptr<Backend> library_;
  Machine& machine_;
  const Flags& flags_;
};

}  // namespace

std::unique_ptr<Backend> with_plain_calls(std::unique_ptr<Backend> library, Machine& machine,
                                          const Flags& flags) {
  return std::make_unique<PlainCalls>(std::move(library), machine, flags);
}

}  // namespace tutti::bench
