// Intel's oneCCL, on host memory.

#include <map>

#include <fmt/format.h>
#include <oneapi/ccl.hpp>

#include "benchmarks/case.h"

namespace tutti::bench {
namespace {

ccl::communicator connect(Communicator& comm) {
  ccl::init();
  ccl::shared_ptr_class<ccl::kvs> store;
  ccl::kvs::address_type address{};
  if (comm.rank() == 0) {
    store = ccl::create_main_kvs();
    address = store->get_address();
  }
  comm.broadcast({address.data(), address.size(), DataType::u8}, 0);
  if (comm.rank() != 0) store = ccl::create_kvs(address);
  return ccl::create_communicator(comm.size(), comm.rank(), store);
}

class OneCcl final : public Backend {
 public:
  explicit OneCcl(Communicator& comm) : comm_(connect(comm)) {}

  std::string version() const override {
    const ccl::library_version version = ccl::get_library_version();
    return fmt::format("oneCCL {}.{}.{}", version.major, version.minor, version.update);
  }

  std::vector<Variant> variants(const Case& row) override {
    using Type = ccl::datatype;
    static const std::map<DataType, Type> kTypes{
        {DataType::i8, Type::int8},     {DataType::u8, Type::uint8},
        {DataType::i16, Type::int16},   {DataType::u16, Type::uint16},
        {DataType::i32, Type::int32},   {DataType::u32, Type::uint32},
        {DataType::i64, Type::int64},   {DataType::u64, Type::uint64},
        {DataType::f32, Type::float32}, {DataType::f64, Type::float64}};
    static const std::map<Op, ccl::reduction> kOps{{Op::sum, ccl::reduction::sum},
                                                   {Op::product, ccl::reduction::prod},
                                                   {Op::min, ccl::reduction::min},
                                                   {Op::max, ccl::reduction::max}};
    if (!row.is_allreduce() || !kTypes.contains(row.type) || !kOps.contains(row.op) ||
        row.ins.size() > 1)
      return {};
    const auto allreduce = [this, row, type = kTypes.at(row.type),
                            op = kOps.at(row.op)](const ccl::allreduce_attr& attributes) {
      ccl::allreduce(row.ins[0], row.outs[0], row.count, type, op, comm_, attributes).wait();
    };
    // oneCCL can keep a call's schedule, under a name for its arguments.
    using Id = ccl::operation_attr_id;
    const auto cached = ccl::create_operation_attr<ccl::allreduce_attr>(
        ccl::attr_val<Id::match_id>(ccl::string_class(std::to_string(++cases_))),
        ccl::attr_val<Id::to_cache>(true));
    return {{"cached", [=] { allreduce(cached); }},
            {"not cached", [=] { allreduce(ccl::default_allreduce_attr); }}};
  }

 private:
  ccl::communicator comm_;
  int cases_ = 0;
};

}  // namespace

std::unique_ptr<Backend> make_oneccl(const Context& context) {
  return std::make_unique<OneCcl>(context.comm);
}

}  // namespace tutti::bench
