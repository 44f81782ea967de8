#include "api/arguments.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "core/types.h"
#include "cuda/runtime/locate.h"

namespace tutti {
namespace {

// More than any address space holds, and far from overflow. A negative count lands beyond it.
constexpr size_t kMaxElements = size_t{1} << 47;

void check_count(size_t count, const char* name) {
  if (count > kMaxElements)
    throw_invalid("{} has a count of {}; the most is 2^47", name, static_cast<int64_t>(count));
}

std::string name_place(Location location) {
  return location.is_device() ? fmt::format("GPU {}", location.index()) : "the host";
}

const char* rule_for_counts(const CollShape& shape) {
  if (!shape.has_parts()) return "they must be equal";
  if (shape.is_alltoall()) return "they must be equal, and a multiple of the ranks";
  return shape.to == Role::owner ? "in must hold out once for each rank"
                                 : "out must hold in once for each rank";
}

void describe_compression(const Options& options, Call& call, Plan& plan) {
  if (options.compression > Compression::int8)
    throw_invalid("compression is unknown ({})", static_cast<int>(options.compression));
  if (!is_float(call.type) || call.type == DataType::f64)
    throw_invalid("compression needs floats of at most 32 bits, not {}", name(call.type));
  if (call.op != Op::sum && call.op != Op::avg) {
    throw_invalid("compression needs a sum or an average, not {}",
                  options.function ? "a function" : name(call.op));
  }
  call.compression = options.compression;
  plan.reduction.type = call.type;  // Also of a call that reduces nothing.
}

}  // namespace

bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  const auto first = reinterpret_cast<uintptr_t>(a);
  const auto second = reinterpret_cast<uintptr_t>(b);
  return a_bytes > 0 && b_bytes > 0 && first < second + b_bytes && second < first + a_bytes;
}

void check_buffer(const ConstBuffer& buffer, const char* name) {
  if (buffer.type() > DataType::boolean)
    throw_invalid("{} has an unknown type ({})", name, static_cast<int>(buffer.type()));
  check_count(buffer.count(), name);
  if (buffer.count() == 0) return;
  if (buffer.data() == nullptr)
    throw_invalid("{} is null, but has a count of {}", name, buffer.count());
  if ((reinterpret_cast<uintptr_t>(buffer.data()) & (size_of(buffer.type()) - 1)) != 0) {
    throw_invalid("{} ({}) is not aligned for {}", name, buffer.data(), tutti::name(buffer.type()));
  }
}

void check_reducible(const ConstBuffer& buffer, Collective collective) {
  if (buffer.struct_size() == 0) return;
  throw_invalid(
      "{} reduces, but the buffer's elements (of {} bytes) have no DataType: pass one, or "
      "specialise DataTypeOf",
      name(collective), buffer.struct_size());
}

void check_rank(int rank, int size, const char* name) {
  if (rank < 0 || rank >= size)
    throw_invalid("{} is {}, but the ranks are 0 to {}", name, rank, size - 1);
}

void check_options(const Options& options, bool may_compress) {
  if (options.compression != Compression::none && !may_compress)
    throw_invalid("only allreduce, reduce_scatter, allgather and broadcast take compression");
  if (options.timeout < 0ms) throw_invalid("timeout is negative ({})", describe(options.timeout));
}

void check_host_options(const Options& options) {
  if (options.stream.is_set())
    throw_invalid("a stream is given, but the buffers are in host memory");
}

void check_disjoint(std::span<const BufferRef> buffers, const char* name,
                    std::vector<BufferRef>& sorted) {
  // Slices of one allocation often come in order, and then need no sorting.
  const auto ends_after_start = [](const BufferRef& a, const BufferRef& b) {
    return std::less()(b.data, a.data + a.bytes);
  };
  if (std::adjacent_find(buffers.begin(), buffers.end(), ends_after_start) == buffers.end()) return;

  sorted.assign(buffers.begin(), buffers.end());
  std::erase_if(sorted, [](const BufferRef& buffer) { return buffer.bytes == 0; });
  std::sort(sorted.begin(), sorted.end(),
            [](const BufferRef& a, const BufferRef& b) { return std::less()(a.data, b.data); });
  const auto clash =
      std::adjacent_find(sorted.begin(), sorted.end(), [](const BufferRef& a, const BufferRef& b) {
        return overlap(a.data, a.bytes, b.data, b.bytes);
      });
  if (clash != sorted.end())
    throw_invalid("two of the {} overlap, at {}", name, static_cast<void*>(clash[1].data));
}

void check_location(std::optional<Location>& known, Location next, const char* name) {
  if (known && *known != next)
    throw_invalid("{} is on {}, but the call has a buffer on {}", name, name_place(next),
                  name_place(*known));
  known = next;
}

void describe_reduction(const Options& options, uint32_t terms, Call& call, Plan& plan) {
  call.subtype = options.subtype;
  if (!plan.reduces()) {
    if (options.scale || options.function)
      throw_invalid("{} reduces nothing, and so takes no scale or function", name(call.collective));
    return;
  }
  if (options.op > Op::bit_xor) throw_invalid("op is unknown ({})", static_cast<int>(options.op));
  if (options.function && options.op != Op::sum)
    throw_invalid("both op ({}) and function are given; give one", name(options.op));
  if (!makes_sense(call.type, options.op))
    throw_invalid("op is {}, which {} does not have", name(options.op), name(call.type));
  if (options.scale && !is_float(call.type))
    throw_invalid("scale needs a floating-point type, not {}", name(call.type));
  if (options.scale && !std::isfinite(*options.scale)) throw_invalid("scale is {}", *options.scale);
  call.op = options.function ? kUserOp : options.op;
  plan.reduction = make_reduction(call.type, options.op, terms);
  plan.factor = options.scale.value_or(1);
  plan.function = options.function ? &options.function : nullptr;
}

void CallBuilder::describe(const Arguments& arguments, const Options& options, Call& call,
                           Plan& plan) {
  const ConstBuffer& in = arguments.in;
  const Buffer& out = arguments.out;
  const CollShape shape = shape_of(arguments.collective);
  plan.from = shape.from;
  plan.to = shape.to;
  check_options(options, plan.to == Role::all || (plan.reduces() && plan.to == Role::owner));
  check_rank(arguments.root, size_, "root");
  plan.ranks = size_;
  call.root = plan.root = arguments.root;
  call.collective = arguments.collective;

  const bool is_source = plan.is_source(rank_);
  const bool is_target = plan.is_target(rank_);
  const bool one_buffer = in.data() == out.data() && in.count() == out.count();
  if (is_source) check_buffer(in, one_buffer ? "the buffer" : "in");
  if (is_target) check_buffer(out, one_buffer ? "the buffer" : "out");
  if (is_source && is_target && in.type() != out.type())
    throw_invalid("in is {}, but out is {}", name(in.type()), name(out.type()));
  if (plan.reduces()) {
    check_reducible(in, call.collective);
    if (is_target) check_reducible(out, call.collective);
  }
  call.type = is_source ? in.type() : out.type();
  plan.unit = static_cast<uint8_t>(size_of(call.type));
  plan.in = is_source ? static_cast<const std::byte*>(in.data()) : nullptr;
  plan.out = is_target ? static_cast<std::byte*>(out.data()) : nullptr;

  if (arguments.counts == nullptr)
    describe_even(arguments, call, plan);
  else
    describe_uneven(arguments, call, plan);
  const bool plainly_in_place = one_buffer && !plan.has_parts();
  if (is_source && is_target && !plainly_in_place) check_overlap(arguments, plan);
  describe_reduction(options, size_, call, plan);
  if (options.compression != Compression::none) describe_compression(options, call, plan);
}

// Flattened, since calling each check would take longer than a small batch's allreduce.
[[gnu::flatten]] std::optional<Location> CallBuilder::describe_batch(
    std::span<const Buffer> buffers, const Options& options, Call& call, Plan& plan) {
  check_options(options);
  const DataType type = buffers.empty() ? DataType::f32 : buffers[0].type();
  const size_t unit = size_of(type);
  std::optional<Location> location;
  cuda::Locator locate(options.stream, /*shares_answers=*/true);
  uint64_t count = 0;
  uint64_t hash = 0;
  batch_.resize(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    check_buffer(buffer, "one of the buffers");
    check_reducible(buffer, Collective::allreduce_batch);
    if (buffer.type() != type)
      throw_invalid("buffer {} is {}, but buffer 0 is {}", i, name(buffer.type()), name(type));
    if (buffer.count() > 0) check_location(location, locate(buffer.data()), "one of the buffers");
    batch_[i] = {static_cast<std::byte*>(buffer.data()), buffer.count() * unit};
    count += buffer.count();
    hash = mix(hash + 1, buffer.count());
  }
  check_disjoint(batch_, "buffers", sorted_);

  call.collective = Collective::allreduce_batch;
  call.type = type;
  call.count = count;
  call.counts = hash;
  plan.unit = static_cast<uint8_t>(unit);
  plan.whole.buffers = batch_;
  describe_reduction(options, size_, call, plan);
  return location;
}

void CallBuilder::describe_even(const Arguments& arguments, Call& call, Plan& plan) const {
  const size_t in = arguments.in.count();
  const size_t out = arguments.out.count();
  call.count = plan.out_parts() == 1 && plan.is_target(rank_) ? out : in / plan.in_parts();
  plan.bytes = call.count * plan.unit;
  if ((plan.is_source(rank_) && in != call.count * plan.in_parts()) ||
      (plan.is_target(rank_) && out != call.count * plan.out_parts())) {
    throw_invalid("in has {} elements and out has {}; in {} on {} ranks {}", in, out,
                  name(call.collective), size_, rule_for_counts(plan));
  }
}

const size_t* CallBuilder::to_bounds(const std::vector<size_t>& counts, const char* name,
                                     size_t element, Plan& plan,
                                     std::vector<size_t>& bounds) const {
  if (std::ssize(counts) != size_)
    throw_invalid("{} has {} entries, but there are {} ranks", name, counts.size(), size_);
  bounds.assign(1, 0);
  for (const size_t count : counts) {
    check_count(count, name);
    check_count(bounds.back() / element + count, name);
    bounds.push_back(bounds.back() + count * element);
    plan.bytes = std::max(plan.bytes, count * element);
  }
  return bounds.data();
}

void CallBuilder::describe_uneven(const Arguments& arguments, Call& call, Plan& plan) {
  const std::vector<size_t>& counts = *arguments.counts;
  const bool pairwise = arguments.out_counts != nullptr;
  // Counts are of the program's elements, so of whole structs where the buffers hold those.
  const size_t element = std::max<size_t>(
      plan.unit, plan.is_source(rank_) ? arguments.in.struct_size() : arguments.out.struct_size());
  plan.bounds = to_bounds(counts, pairwise ? "in_counts" : "counts", element, plan, bounds_);
  const size_t total = bounds_.back() / element;
  size_t out_total = total;
  if (pairwise) {
    plan.whole.out_bounds =
        to_bounds(*arguments.out_counts, "out_counts", element, plan, out_bounds_);
    out_total = out_bounds_.back() / element;
    if (counts[rank_] != (*arguments.out_counts)[rank_]) {
      throw_invalid(
          "in_counts has this rank send itself {} elements, but out_counts has it receive {}",
          counts[rank_], (*arguments.out_counts)[rank_]);
    }
    call.counts = Call::kPairwiseCounts;
  } else {
    call.count = bounds_.back() / plan.unit;
    for (const size_t count : counts)
      call.counts = mix(call.counts + 1, count * element / plan.unit);
  }
  const auto expect = [&](const char* name, const ConstBuffer& buffer, size_t expected) {
    if (buffer.bytes() != expected * element)
      throw_invalid("{} has {} elements, but the counts make it {}", name, buffer.bytes() / element,
                    expected);
  };
  if (plan.is_source(rank_))
    expect("in", arguments.in, plan.to == Role::owner ? total : counts[rank_]);
  if (plan.is_target(rank_))
    expect("out", arguments.out, plan.from == Role::owner ? out_total : counts[rank_]);
}

void CallBuilder::check_overlap(const Arguments& arguments, const Plan& plan) const {
  if (!overlap(plan.in, arguments.in.bytes(), plan.out, arguments.out.bytes())) return;
  const bool in_place = plan.in + plan.in_offset(rank_) == plan.out + plan.out_offset(rank_);
  if (!in_place)
    throw_invalid("in and out overlap, but not as the in-place form of {} has them",
                  name(arguments.collective));
  if (plan.is_alltoallv() && bounds_ != out_bounds_)
    throw_invalid("in is out, but in_counts and out_counts differ");
}

}  // namespace tutti
