#include "tests/support/model_checks.h"

#include <cfloat>
#include <cmath>

#include "core/types.h"
#include "tests/support/reference.h"

namespace tutti::test {
namespace {

constexpr size_t kGuardBytes = 32;

Values slice(const Values& values, size_t first, size_t count) {
  return {values.data() + first, values.data() + first + count};
}

Values reduce_in_rank_order(DataType type, Op op, const std::vector<Values>& inputs) {
  Values result(inputs[0].size());
  std::vector<uint64_t> terms(inputs.size());
  for (size_t i = 0; i < result.size(); ++i) {
    for (size_t rank = 0; rank < inputs.size(); ++rank) terms[rank] = encode(type, inputs[rank][i]);
    result[i] = decode(type, reference_reduce(type, op, terms, terms.size()));
  }
  return result;
}

// The manual's bound on the error of a compressed reduction, and the rounding of any reduction. A
// block whose sums may overflow has no bound.
std::string compare_within_bound(Compression format, DataType type, Op op,
                                 const std::vector<Values>& inputs, const Values& got) {
  const auto ranks = static_cast<double>(inputs.size());
  const double divisor = op == Op::avg ? ranks : 1;
  const double last_place = decode(type, encode(type, 1.) + 1) - 1;
  for (size_t i = 0; i < got.size(); ++i) {
    double exact = 0;
    double magnitudes = 0;
    for (const Values& input : inputs) {
      exact += input[i] / divisor;
      double largest = 0;
      const size_t first = format == Compression::int8 ? i / 32 * 32 : i;
      const size_t end = format == Compression::int8 ? std::min(first + 32, got.size()) : i + 1;
      for (size_t j = first; j < end; ++j)
        largest = std::isfinite(input[j]) ? std::max(largest, std::abs(input[j])) : largest;
      magnitudes += largest / divisor;
    }
    const bool may_overflow = op == Op::sum && magnitudes > 0.9 * largest_of(type);
    const double bound =
        magnitudes * ((format == Compression::int8 ? 1. / 62 : 1. / 127) + last_place) +
        ranks * std::max<double>(FLT_MIN, 4 * decode(type, 1));
    bool holds = may_overflow || std::abs(got[i] - exact) <= bound;
    if (!std::isfinite(exact))
      holds = got[i] == exact || (std::isnan(got[i]) && (std::isnan(exact) || may_overflow));
    if (!holds) return fmt::format("element {} is {}, not {} +- {}", i, got[i], exact, bound);
  }
  return {};
}

void expect_same_on_all_ranks(Communicator& comm, const std::byte* data, size_t bytes) {
  const size_t own = std::hash<std::string_view>()({reinterpret_cast<const char*>(data), bytes});
  std::vector<size_t> all(comm.size());
  comm.allgather(own, all);
  EXPECT_EQ(all, std::vector(all.size(), own));
}

}  // namespace

Buffer Placement::add(DataType type, size_t count) {
  const size_t first = round_up(used_ + kGuardBytes, 16) + (misaligned_ ? size_of(type) : 0);
  const size_t end = first + count * size_of(type);
  if (end + kGuardBytes > arena_.size) throw std::length_error("the arena is too small");
  std::memset(arena_.image + used_, 0x5a, end + kGuardBytes - used_);
  used_ = end;
  return {arena_.data + first, count, type};
}

Buffer Placement::add(DataType type, const Values& values) {
  const Buffer buffer = add(type, values.size());
  store_values(type, values, image_of(buffer));
  return buffer;
}

void Placement::upload(bool late) {
  before_.assign(arena_.image, arena_.image + used_ + kGuardBytes);
  arena_.upload(before_.size(), late);
}

void Placement::download(const std::vector<Buffer>& written) {
  arena_.download(before_.size());
  for (const Buffer& buffer : written)
    std::copy_n(image_of(buffer), buffer.bytes(), before_.data() + offset_of(buffer));
  EXPECT_EQ(std::memcmp(before_.data(), arena_.image, before_.size()), 0)
      << "the call wrote outside its outputs";
}

void call_once(const std::function<Work()>& call) { call().wait(); }

void check_norm(Communicator& comm, Arena& arena, const NormCase& test, const Caller& caller) {
  SCOPED_TRACE(fmt::format("norm of {} x {} x {}, seed {}", name(test.type), test.rows,
                           test.row_length, test.seed));
  const size_t count = test.rows * test.row_length;
  std::mt19937_64 shared(test.seed);
  std::vector<Values> inputs(comm.size());
  for (Values& input : inputs) {
    input = normal_values(test.type, count, shared);
    for (double& value : input)
      value = test.exact_sums ? std::round(std::clamp(value, -2., 2.) * 4) / 4 : value;
  }
  // Each rank has its own residual and weight.
  std::mt19937_64 own(shared() + comm.rank());
  Values residuals = normal_values(test.type, count, own);
  const Values weights = normal_values(test.type, test.row_length, own);
  const float epsilon = test.seed % 2 == 0 ? 1e-6F : 0.25F;

  Placement placement(arena, test.misaligned && comm.rank() % 2 == 1);
  const Buffer in = placement.add(test.type, inputs[comm.rank()]);
  const Buffer residual = placement.add(test.type, residuals);
  const Buffer weight = placement.add(test.type, weights);
  const Buffer out = test.in_place ? in : placement.add(test.type, count);
  placement.upload(test.seed % 5 == 0);
  caller([&] {
    return comm.allreduce_rms_norm(in, residual, weight, out, epsilon,
                                   arena.on_stream({.async = test.async}));
  });
  placement.download({residual, out});
  const Values expected = reference_norm(
      test.type, reduce_in_rank_order(test.type, Op::sum, inputs), residuals, weights, epsilon);
  EXPECT_EQ(compare_values(placement.values_of(residual), residuals), "");
  EXPECT_EQ(compare_values(placement.values_of(out), expected), "");
}

void check_dynamic(Communicator& comm, Arena& arena, const DynamicCase& test,
                   const Caller& caller) {
  SCOPED_TRACE(fmt::format("dynamic counts of {}, to {}, seed {}", name(test.type), test.max_count,
                           test.seed));
  const int ranks = comm.size();
  const int rank = comm.rank();
  const size_t unit = size_of(test.type);
  // By source and target. Some ranks send nothing, some get nothing, and most pairs have little.
  std::mt19937_64 shared(test.seed);
  std::vector counts(ranks, Values(ranks));
  const size_t silent = shared() % (2 * ranks);
  const size_t idle = shared() % (2 * ranks);
  for (size_t source = 0; source < counts.size(); ++source) {
    for (size_t target = 0; target < counts.size(); ++target) {
      const size_t most = test.max_count >> std::array{0, 0, 3, 40}[shared() % 4];
      const size_t count = shared() % (most + 1) / test.multiple * test.multiple;
      counts[source][target] = source == silent || target == idle ? 0 : count;
    }
  }
  Values arriving(ranks);
  for (int source = 0; source < ranks; ++source) arriving[source] = counts[source][rank];
  const auto append = [&](std::vector<std::byte>& bytes, int source, int target) {
    std::mt19937_64 pair(test.seed + source * ranks + target);
    std::generate_n(std::back_inserter(bytes), static_cast<size_t>(counts[source][target]) * unit,
                    [&] { return static_cast<std::byte>(pair()); });
  };
  std::vector<std::byte> sent;
  std::vector<std::byte> expected;
  for (int peer = 0; peer < ranks; ++peer) {
    append(sent, rank, peer);
    append(expected, peer, rank);
  }

  std::mt19937_64 own(shared() + rank);
  const auto capacity_for = [&](size_t bytes) {
    if (test.capacity != 0) return test.capacity;
    return bytes / unit + (own() % 2 == 0 ? 0 : own() % (test.max_count + 1));
  };
  Placement placement(arena, test.misaligned && rank % 2 == 1);
  const Buffer in = placement.add(test.type, capacity_for(sent.size()));
  const Buffer out = placement.add(test.type, capacity_for(expected.size()));
  const Buffer in_counts = placement.add(DataType::i64, counts[rank]);
  const Buffer out_counts = placement.add(DataType::i64, ranks);
  std::copy(sent.begin(), sent.end(), placement.image_of(in));
  placement.upload(test.seed % 5 == 0);
  caller([&] {
    return comm.alltoallv_dynamic(in, out, in_counts, out_counts,
                                  arena.on_stream({.async = test.async}));
  });
  placement.download({{out.data(), expected.size(), DataType::u8}, out_counts});
  EXPECT_EQ(placement.values_of(out_counts), arriving);
  EXPECT_TRUE(std::equal(expected.begin(), expected.end(), placement.image_of(out)));
}

void check_compressed(Communicator& comm, Arena& arena, const Scenario& scenario,
                      Compression format, Compresses compresses, const Caller& caller) {
  const DataType type = scenario.type;
  SCOPED_TRACE(fmt::format("{} of form {}, {} x {}, {}, seed {}", name(format),
                           static_cast<int>(scenario.form), name(type), scenario.count,
                           name(scenario.op), scenario.seed));
  const int ranks = comm.size();
  const int rank = comm.rank();
  const bool scatters = scenario.form == Form::reduce_scatter;
  const bool gathers = scenario.form == Form::allgather;
  const bool reduces = scatters || scenario.form == Form::allreduce;
  std::mt19937_64 shared(scenario.seed);
  std::vector counts(scatters || gathers ? ranks : 1, scenario.count);
  for (size_t& count : counts)
    count = scenario.uneven && shared() % 3 != 0 ? shared() % (count + 1) * (shared() % 2) : count;
  std::vector<size_t> starts{0};
  for (const size_t count : counts) starts.push_back(starts.back() + count);
  const auto factor_of = [&](int source) {
    return scenario.scaled && reduces ? 1 - source / 8. : 1;
  };
  std::vector<Values> inputs(ranks);
  for (int source = 0; source < ranks; ++source)
    inputs[source] = wild_values(type, gathers ? counts[source] : starts.back(), shared);

  Placement placement(arena, scenario.misaligned && rank % 2 == 1);
  const auto own_part = [&](const Buffer& whole) {
    return Buffer(static_cast<std::byte*>(whole.data()) + starts[rank] * size_of(type),
                  counts[rank], type);
  };
  Buffer in = placement.add(type, inputs[rank].size());
  Buffer out = placement.add(type, scatters ? counts[rank] : starts.back());
  if (scenario.in_place && gathers)
    in = own_part(out);
  else if (scenario.in_place || scenario.form == Form::broadcast)
    out = scatters ? own_part(in) : in;
  store_values(type, inputs[rank], placement.image_of(in));
  Options options =
      arena.on_stream({.op = scenario.op, .async = scenario.async, .compression = format});
  if (factor_of(rank) != 1) options.scale = factor_of(rank);
  placement.upload();
  caller([&] {
    if (scenario.form == Form::allreduce) return comm.allreduce(in, out, options);
    if (scenario.form == Form::broadcast) return comm.broadcast(out, scenario.root, options);
    if (!scenario.uneven)
      return gathers ? comm.allgather(in, out, options) : comm.reduce_scatter(in, out, options);
    return gathers ? comm.allgatherv(in, out, counts, options)
                   : comm.reduce_scatterv(in, out, counts, options);
  });
  placement.download({out});
  const Values got = placement.values_of(out);
  if (!scatters) expect_same_on_all_ranks(comm, placement.image_of(out), out.bytes());

  if (!reduces) {
    for (size_t part = 0; part < counts.size(); ++part) {
      const Values& sent = inputs[gathers ? part : scenario.root];
      EXPECT_EQ(
          compare_values(
              slice(got, starts[part], counts[part]),
              compresses == Compresses::nothing ? sent : reference_compress(format, type, sent)),
          "");
    }
    return;
  }
  for (int source = 0; source < ranks; ++source) {
    if (scatters) inputs[source] = slice(inputs[source], starts[rank], counts[rank]);
    for (double& value : inputs[source])
      value = decode(type, reference_scale(type, encode(type, value), factor_of(source)));
  }
  if (compresses == Compresses::nothing) {
    EXPECT_EQ(compare_values(got, reduce_in_rank_order(type, scenario.op, inputs)), "");
    return;
  }
  EXPECT_EQ(compare_within_bound(format, type, scenario.op, inputs, got), "");
  if (compresses == Compresses::each_host) return;
  EXPECT_EQ(compare_values(
                got, reference_compressed_reduce(format, type, scenario.op, inputs, !scatters)),
            "");
}

}  // namespace tutti::test
