#include "tests/support/scenario.h"

#include <numeric>

#include "core/hash.h"
#include "core/types.h"
#include "tests/support/reference.h"

namespace tutti::test {
namespace {

constexpr size_t kGuard = 64;

// One rank's view of a scenario. It follows the API's documentation, not the library's CollShape.
struct View : Scenario {
  int rank;
  int ranks;

  bool reduces() const {
    return form == Form::allreduce || form == Form::reduce || form == Form::reduce_scatter;
  }
  bool splits_input() const {
    return form == Form::reduce_scatter || form == Form::scatter || form == Form::alltoall;
  }
  bool joins_output() const {
    return form == Form::allgather || form == Form::gather || form == Form::alltoall;
  }
  bool sends() const { return rank == root || (form != Form::broadcast && form != Form::scatter); }
  bool receives() const { return rank == root || (form != Form::reduce && form != Form::gather); }

  // The elements that go from `source` to `target`.
  size_t length(int source, int target) const {
    if (!uneven || (!splits_input() && !joins_output())) return count;
    const int key = form != Form::alltoall ? (joins_output() ? source : target)
                    : in_place             ? source * target + source + target
                                           : source * ranks + target;
    const uint64_t random = mix(seed + 1, key) >> 8;
    return random % 4 == 0 ? 0 : random / 4 % (count + 1);
  }
  std::vector<size_t> in_counts(int source) const {
    std::vector<size_t> counts(splits_input() ? ranks : 1);
    for (int target = 0; target < std::ssize(counts); ++target)
      counts[target] = length(source, target);
    return counts;
  }
  std::vector<size_t> out_counts() const {
    std::vector<size_t> counts(joins_output() ? ranks : 1);
    for (int source = 0; source < std::ssize(counts); ++source)
      counts[source] = length(source, rank);
    return counts;
  }

  std::optional<double> factor(int source) const {
    if (!scaled || !reduces() || !is_float(type) || source % 3 == 2) return std::nullopt;
    return exact_values ? 1 + source % 2 : 0.3 + 0.17 * source;
  }
  uint64_t input(int source, size_t index) const {
    return sample(type, op, exact_values, mix(seed, index), source, ranks);
  }
};

size_t sum(const std::vector<size_t>& counts, size_t first = SIZE_MAX) {
  return std::accumulate(counts.begin(),
                         counts.begin() + static_cast<ptrdiff_t>(std::min(first, counts.size())),
                         size_t{0});
}

void write_expected(const View& view, std::byte* out) {
  const size_t unit = size_of(view.type);
  const std::vector<size_t> counts = view.out_counts();
  std::vector<uint64_t> terms(view.ranks);
  for (int part = 0; part < std::ssize(counts); ++part) {
    const int from = view.joins_output() ? part : view.root;
    const size_t first = view.splits_input() ? sum(view.in_counts(from), view.rank) : 0;
    for (size_t i = first; i < first + counts[part]; ++i, out += unit) {
      for (int source = 0; source < view.ranks && view.reduces(); ++source) {
        const auto factor = view.factor(source);
        terms[source] = factor ? reference_scale(view.type, view.input(source, i), *factor)
                               : view.input(source, i);
      }
      const uint64_t bits = view.reduces() ? reference_reduce(view.type, view.op, terms, view.ranks)
                                           : view.input(from, i);
      std::memcpy(out, &bits, unit);
    }
  }
}

Work call(Communicator& comm, const View& view, Buffer in, Buffer out, const Options& options) {
  const std::vector<size_t> counts =
      view.splits_input() ? view.in_counts(view.rank) : view.out_counts();
  const bool v = view.uneven;
  switch (view.form) {
    case Form::allreduce:
      return view.in_place ? comm.allreduce(out, options) : comm.allreduce(in, out, options);
    case Form::broadcast:
      return comm.broadcast(out, view.root, options);
    case Form::reduce:
      return comm.reduce(in, out, view.root, options);
    case Form::allgather:
      return v ? comm.allgatherv(in, out, counts, options) : comm.allgather(in, out, options);
    case Form::reduce_scatter:
      return v ? comm.reduce_scatterv(in, out, counts, options)
               : comm.reduce_scatter(in, out, options);
    case Form::gather:
      return v ? comm.gatherv(in, out, counts, view.root, options)
               : comm.gather(in, out, view.root, options);
    case Form::scatter:
      return v ? comm.scatterv(in, out, counts, view.root, options)
               : comm.scatter(in, out, view.root, options);
    default:
      return v ? comm.alltoallv(in, out, counts, view.out_counts(), options)
               : comm.alltoall(in, out, options);
  }
}

}  // namespace

Scenario Scenario::random(std::mt19937_64& random, int ranks, size_t max_bytes, bool exact_values) {
  const auto pick = [&](const auto& choices) { return choices[random() % choices.size()]; };
  const auto one_in = [&](unsigned odds) { return random() % odds == 0; };
  Scenario s;
  s.form = one_in(4) ? Form::allreduce : pick(kForms);
  s.type = pick(all_types());
  s.op = one_in(3) ? Op::sum : pick(ops_for(s.type));
  const size_t max_count = max_bytes / size_of(s.type) / (s.form > Form::reduce ? ranks : 1);
  s.count = random() % ((max_count >> random() % std::bit_width(max_count)) + 1);
  if (one_in(6)) s.count = max_count - random() % (max_count / 2);
  s.root = static_cast<int>(random() % ranks);
  s.in_place = one_in(2);
  s.uneven = one_in(3);
  s.misaligned = one_in(3);
  s.scaled = one_in(4);
  s.exact_values = exact_values;
  s.async = one_in(5);
  s.seed = random();
  return s;
}

bool check(Communicator& comm, Arena& arena, const Scenario& scenario) {
  View view{scenario, comm.rank(), comm.size()};
  view.in_place |= view.form == Form::broadcast;
  const size_t unit = size_of(view.type);
  const size_t in_count = sum(view.in_counts(view.rank));
  const size_t out_count = sum(view.out_counts());
  const auto shift = [&](int salt) { return view.misaligned ? (view.rank + salt) * unit % 16 : 0; };

  size_t in_at = kGuard + shift(1);
  size_t out_at = round_up(in_at + in_count * unit + kGuard, 16) + shift(2);
  if (view.in_place) {
    out_at = in_at + (view.splits_input() && !view.joins_output()
                          ? sum(view.in_counts(view.rank), view.rank) * unit
                          : 0);
    in_at +=
        view.joins_output() && !view.splits_input() ? sum(view.out_counts(), view.rank) * unit : 0;
  }
  const size_t bytes = std::max(in_at + in_count * unit, out_at + out_count * unit) + kGuard;
  if (bytes > arena.size) throw std::length_error("the arena is too small");

  std::memset(arena.image, 0xa5, bytes);
  for (size_t i = 0; i < in_count && view.sends(); ++i) {
    const uint64_t bits = view.input(view.rank, i);
    std::memcpy(arena.image + in_at + i * unit, &bits, unit);
  }
  std::vector expected(arena.image, arena.image + bytes);
  if (view.receives()) write_expected(view, &expected[out_at]);

  arena.upload(bytes, mix(view.seed, view.rank) % 8 == 0);
  Work work;
  arena.run(comm, [&] {
    work = call(comm, view, {arena.data + in_at, in_count, view.type},
                {arena.data + out_at, out_count, view.type},
                arena.on_stream({.op = view.op,
                                 .scale = view.factor(view.rank),
                                 .async = view.async,
                                 .timeout = view.timeout}));
  });
  if (view.async) work.wait();
  arena.download(bytes);
  // The arena checks only the communicator that it was made with, and this may be a subgroup.
  if (arena.stream().is_set()) comm.check();

  const size_t wrong =
      std::mismatch(expected.begin(), expected.end(), arena.image).first - expected.begin();
  if (wrong == bytes) return true;
  ADD_FAILURE() << fmt::format(
      "form {} of {} x {}, {}, root {}, in place {}, uneven {}, misaligned {}, scaled {}: byte {} "
      "of the output is {:#x}, not {:#x}",
      static_cast<int>(view.form), name(view.type), view.count, name(view.op), view.root,
      view.in_place, view.uneven, view.misaligned, view.scaled,
      static_cast<ptrdiff_t>(wrong - out_at), static_cast<int>(arena.image[wrong]),
      static_cast<int>(expected[wrong]));
  comm.abort();  // One report is enough, and the others must not wait for this rank.
  return false;
}

}  // namespace tutti::test
