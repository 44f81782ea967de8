// The calls that layers of a model make: `allreduce_rms_norm` and `alltoallv_dynamic`.

#include <cmath>

#include "api/impl.h"

namespace tutti {
namespace {

struct NamedBuffer {
  const char* name;
  ConstBuffer buffer;
  bool is_written = false;

  BufferRef ref() const {
    return {static_cast<std::byte*>(const_cast<void*>(buffer.data())), buffer.bytes()};
  }
};

// Checks each buffer, and that none which the call writes overlaps another. Returns their location.
std::optional<Location> check_buffers(std::span<const NamedBuffer> buffers, StreamView stream) {
  std::optional<Location> location;
  cuda::Locator locate(stream, /*shares_answers=*/true);
  for (const NamedBuffer& one : buffers) {
    check_buffer(one.buffer, one.name);
    if (one.buffer.count() > 0) check_location(location, locate(one.buffer.data()), one.name);
    for (const NamedBuffer& earlier : std::span(buffers.data(), &one)) {
      if ((one.is_written || earlier.is_written) &&
          overlap(one.buffer.data(), one.buffer.bytes(), earlier.buffer.data(),
                  earlier.buffer.bytes()))
        throw_invalid("{} and {} overlap", earlier.name, one.name);
    }
  }
  return location;
}

void check_same_type(const NamedBuffer& one, const ConstBuffer& in) {
  if (one.buffer.type() != in.type())
    throw_invalid("in is {}, but {} is {}", name(in.type()), one.name, name(one.buffer.type()));
}

}  // namespace

Work Communicator::Impl::run_norm(ConstBuffer in, Buffer residual, ConstBuffer weight, Buffer out,
                                  float epsilon, const Options& options) {
  Plan plan{{.ranks = host_comm_.size(), .bytes = in.bytes()},
            static_cast<const std::byte*>(in.data()),
            static_cast<std::byte*>(out.data())};
  plan.dispatch_log = host_comm_.dispatch_log();
  const std::array<NamedBuffer, 4> buffers{
      {{"residual", residual, true}, {"weight", weight}, {"out", out, true}, {"in", in}}};
  const std::array refs{buffers[0].ref(), buffers[1].ref()};
  plan.whole.buffers = refs;
  cuda::StreamInfo where;
  const auto describe = [&](Call& call) {
    check_options(options);
    const std::optional<Location> location =
        check_buffers(std::span(buffers).first(in.data() == out.data() ? 3 : 4), options.stream);
    for (const NamedBuffer& one : buffers) check_same_type(one, in);
    if (!is_model_float(in.type()))
      throw_invalid("allreduce_rms_norm takes f16, bf16 or f32, not {}", name(in.type()));
    if (residual.count() != in.count() || out.count() != in.count()) {
      throw_invalid("in has {} elements, residual has {} and out has {}; they must be equal",
                    in.count(), residual.count(), out.count());
    }
    if (weight.count() == 0 || in.count() % weight.count() != 0) {
      throw_invalid("in has {} elements, which are not whole rows as long as weight, which has {}",
                    in.count(), weight.count());
    }
    if (!std::isfinite(epsilon) || epsilon < 0) throw_invalid("epsilon is {}", epsilon);
    if (options.op != Op::sum || options.scale || options.function)
      throw_invalid("allreduce_rms_norm sums, and so takes no other op, scale or function");

    call.collective = Collective::allreduce_rms_norm;
    call.type = in.type();
    call.count = in.count();
    call.counts = weight.count();
    call.epsilon = std::abs(epsilon);  // Ranks agree on its bits, and -0 has others than 0.
    plan.unit = static_cast<uint8_t>(size_of(call.type));
    describe_reduction(options, host_comm_.size(), call, plan);
    if (plan.bytes > 0) where = validate_location(location, options, call);
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    host_comm_.health()->recorder().count_bytes(plan.bytes);
    if (plan.bytes == 0) return Work();
    if (call.on_device) return engine_->run_model_call(where, call, plan, options);
    return run_on_host(norm_route_, call, plan, options);
  });
}

Work Communicator::Impl::run_dynamic(ConstBuffer in, Buffer out, ConstBuffer in_counts,
                                     Buffer out_counts, const Options& options) {
  Plan plan{{.from = Role::owner, .to = Role::owner, .ranks = host_comm_.size()},
            static_cast<const std::byte*>(in.data()),
            static_cast<std::byte*>(out.data())};
  plan.dispatch_log = host_comm_.dispatch_log();
  const std::array<NamedBuffer, 4> buffers{
      {{"in", in}, {"out", out, true}, {"in_counts", in_counts}, {"out_counts", out_counts, true}}};
  const std::array refs{buffers[0].ref(), buffers[1].ref(), buffers[2].ref(), buffers[3].ref()};
  plan.whole.buffers = refs;
  cuda::StreamInfo where;
  const auto describe = [&](Call& call) {
    check_options(options);
    const std::optional<Location> location = check_buffers(buffers, options.stream);
    check_same_type(buffers[1], in);
    call.count = std::max<size_t>(in.struct_size(), 1);
    if (call.count != std::max<size_t>(out.struct_size(), 1)) {
      throw_invalid("the elements of in have {} bytes, but those of out have {}", call.count,
                    std::max<size_t>(out.struct_size(), 1));
    }
    for (const NamedBuffer& counts : std::span(buffers).last(2)) {
      if (counts.buffer.type() != DataType::i64 ||
          counts.buffer.count() != static_cast<size_t>(plan.ranks)) {
        throw_invalid("{} is {} x {}, but must be i64 x {}, one for each rank", counts.name,
                      name(counts.buffer.type()), counts.buffer.count(), plan.ranks);
      }
    }

    call.collective = Collective::alltoallv_dynamic;
    call.type = in.type();
    plan.unit = static_cast<uint8_t>(size_of(call.type));
    describe_reduction(options, host_comm_.size(), call, plan);
    where = validate_location(location, options, call);
  };
  return issue(options.timeout, describe, [&](const Call& call) {
    host_comm_.health()->recorder().count_bytes(std::max(in.bytes(), out.bytes()));
    if (call.on_device) return engine_->run_model_call(where, call, plan, options);
    return run_on_host(dynamic_route_, call, plan, options);
  });
}

}  // namespace tutti
