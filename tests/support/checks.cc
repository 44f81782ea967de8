#include "tests/support/checks.h"

#include <thread>

#include "core/hash.h"
#include "tests/support/reference.h"

namespace tutti::test {

void check_random_scenarios(Communicator& comm, Arena& arena, uint64_t seed, int count,
                            size_t max_bytes, bool exact_values) {
  std::mt19937_64 random(seed);
  for (int i = 0; i < count; ++i) {
    if (i % 16 == 15) comm.barrier(arena.on_stream());
    check(comm, arena, Scenario::random(random, comm.size(), max_bytes, exact_values));
  }
}

void check_every_reduction(Communicator& comm, Arena& arena, size_t count, bool exact_values) {
  uint64_t seed = 0;
  for (const DataType type : all_types()) {
    for (const Op op : ops_for(type))
      check(comm, arena,
            {.type = type,
             .op = op,
             .count = count,
             .in_place = ++seed % 2 == 0,
             .exact_values = exact_values,
             .seed = seed});
  }
}

void check_edge_values(Communicator& comm, Arena& arena, size_t large_prime, bool exact_values) {
  const Buffer nothing{static_cast<float*>(nullptr), 0};
  comm.allreduce(nothing, arena.on_stream());
  comm.broadcast(nothing, 0, arena.on_stream());
  comm.alltoall(nothing, nothing, arena.on_stream());
  for (const size_t count : {size_t{1}, comm.size() - size_t{1}, large_prime}) {
    for (const Form form : kForms) {
      const size_t each = form > Form::reduce && count == large_prime ? 251 : count;
      check(comm, arena,
            {.form = form,
             .count = each,
             .root = comm.size() - 1,
             .misaligned = true,
             .exact_values = exact_values,
             .seed = count});
    }
  }
  if (comm.size() != 3) return;
  const Options average = arena.on_stream({.op = Op::avg});
  auto* image = arena.image_as<int>();
  std::fill_n(image, 6, std::array{1, 2, 6}[comm.rank()]);
  arena.upload(6 * sizeof(int));
  comm.allreduce(arena.buffer<int>(0, 1), arena.buffer<int>(3, 1), average);
  comm.reduce_scatter(arena.buffer<int>(0, 3), arena.buffer<int>(4, 1), average);
  comm.reduce(arena.buffer<int>(0, 1), arena.buffer<int>(5, 1), 2, average);
  arena.download(6 * sizeof(int));
  EXPECT_EQ(std::vector(image + 3, image + 6),
            (std::vector{3, 3, comm.rank() == 2 ? 3 : image[0]}));
}

void check_back_to_back(Communicator& comm, Arena& arena, int calls) {
  struct Step {
    size_t first, count;
    int root;  // Of a broadcast, or -1.
  };
  const auto ranks = static_cast<uint32_t>(comm.size());
  const auto rank = static_cast<uint32_t>(comm.rank());
  auto* image = arena.image_as<uint32_t>();
  std::mt19937 random(ranks);
  for (int done = 0; done < calls;) {
    const auto base = [round = done](size_t i) { return static_cast<uint32_t>(mix(round + 1, i)); };
    std::vector<Step> steps;
    size_t used = 0;
    for (; done < calls && steps.size() < 1000 && used + 50'000 < arena.size / 4; ++done) {
      const size_t count = 1 + random() % (random() % 200 == 0  ? 40'000
                                           : random() % 10 == 0 ? 1500
                                                                : 60);
      steps.push_back({used, count, random() % 4 == 0 ? static_cast<int>(random() % ranks) : -1});
      used += random() % 2 == 0 ? count : (used + count + 3) / 4 * 4 - used;
    }
    for (size_t i = 0; i < used; ++i) image[i] = base(i) * (rank + 1);
    arena.upload(used * 4);
    for (const auto& [first, count, root] : steps) {
      if (rank == ranks / 2 && base(first) % 300 == 0)
        std::this_thread::sleep_for(base(first) % 7 * 50us);
      const Buffer buffer = arena.buffer<uint32_t>(first, count);
      root < 0 ? comm.allreduce(buffer, arena.on_stream())
               : comm.broadcast(buffer, root, arena.on_stream());
    }
    arena.download(used * 4);
    for (const auto& [first, count, root] : steps) {
      const uint32_t factor = root < 0 ? ranks * (ranks + 1) / 2 : root + 1;
      size_t i = first;
      while (i < first + count && image[i] == base(i) * factor) ++i;
      ASSERT_EQ(i, first + count) << "in a call of " << count << " with root " << root
                                  << ", before call " << done;
    }
  }
}

void check_replicas(Communicator& comm, Arena& arena, int replicas, size_t count, DataType type) {
  const size_t unit = size_of(type);
  const size_t stride = count * unit / 16 * 16 + 32;
  for (const Op op : {Op::sum, Op::avg, Op::max}) {
    for (const bool broadcast : {false, true}) {
      if (broadcast && op != Op::sum) continue;
      // Only an average needs all ranks to have equally many.
      const auto replicas_of = [&](int rank) {
        return op == Op::avg ? replicas : replicas + rank % 2;
      };
      const int sources = comm.size() * (replicas + 1);
      const auto input = [&](int rank, int replica, size_t i) {
        return sample(type, op, true, mix(count, i), rank * (replicas + 1) + replica, sources);
      };
      std::vector<Replica> list;
      for (int replica = 0; replica < replicas_of(comm.rank()); ++replica) {
        list.push_back({{arena.data + replica * stride, count, type}, arena.stream()});
        for (size_t i = 0; i < count; ++i) {
          const uint64_t bits = input(comm.rank(), replica, i);
          std::memcpy(arena.image + replica * stride + i * unit, &bits, unit);
        }
      }
      arena.upload(list.size() * stride, true);
      arena.run(comm, [&] {
        broadcast ? comm.broadcast_multi(list, comm.size() - 1, replicas - 1)
                  : comm.allreduce_multi(list, {.op = op});
      });
      arena.download(list.size() * stride);

      std::vector<uint64_t> terms;
      for (size_t i = 0; i < count; ++i) {
        terms.clear();
        for (int rank = 0; rank < comm.size(); ++rank) {
          for (int replica = 0; replica < replicas_of(rank); ++replica)
            terms.push_back(input(rank, replica, i));
        }
        const uint64_t expected = broadcast ? input(comm.size() - 1, replicas - 1, i)
                                            : reference_reduce(type, op, terms, terms.size());
        for (size_t replica = 0; replica < list.size(); ++replica) {
          if (std::memcmp(arena.image + replica * stride + i * unit, &expected, unit) == 0)
            continue;
          FAIL() << "replica " << replica << " of " << list.size() << ", element " << i << ", "
                 << name(type) << " " << (broadcast ? "broadcast" : name(op));
        }
      }
    }
  }
}

void check_messages(Communicator& comm, Arena& arena, int rounds, size_t max_count) {
  const int rank = comm.rank();
  auto* image = arena.image_as<uint32_t>();
  for (int round = 0; round < rounds; ++round) {
    const bool exchanges = round % 3 == 0;
    const bool in_place = round % 3 == 1;
    const int each = exchanges ? 1 + round % 2 * 6 : 1;
    const auto count_of = [&](int source, int target, int message) -> size_t {
      const uint64_t pair = in_place ? (source + 1) * (target + 1) : source * 100 + target;
      const uint64_t draw = mix(mix(round + 1, pair), message) >> 8;
      return draw % 7 == 0 ? 0 : draw / 7 % (draw % 7 < 3 ? 50 : max_count / each);
    };
    const auto value = [&](int source, int target, int message, size_t i) {
      return static_cast<uint32_t>(mix(round + 1, source * 10'000 + target * 10 + message) + i);
    };
    std::vector<Send> sends;
    std::vector<Receive> receives;
    std::array<std::vector<size_t>, 2> counts;
    std::vector<uint32_t> expected;
    for (int i = 0; i < comm.size() * each; ++i) {
      const size_t count = counts[0].emplace_back(count_of(rank, i / each, i % each));
      sends.push_back({arena.buffer<uint32_t>(expected.size(), count), i / each, i % each});
      for (size_t j = 0; j < count; ++j) expected.push_back(value(rank, i / each, i % each, j));
    }
    const Buffer in = arena.buffer<uint32_t>(0, expected.size());
    std::copy(expected.begin(), expected.end(), image);
    if (in_place) expected.clear();
    const size_t first = expected.size();
    for (int i = 0; i < comm.size() * each; ++i) {
      const size_t count = counts[1].emplace_back(count_of(i / each, rank, i % each));
      receives.push_back({arena.buffer<uint32_t>(expected.size(), count), i / each, i % each});
      for (size_t j = 0; j < count; ++j) expected.push_back(value(i / each, rank, i % each, j));
    }
    const Buffer out = arena.buffer<uint32_t>(first, expected.size() - first);
    image[expected.size()] = round;  // A guard.
    expected.push_back(round);

    arena.upload(4 * expected.size(), rank == round % 16);
    arena.run(comm, [&] {
      exchanges ? comm.exchange(sends, receives, arena.on_stream())
                : comm.alltoallv(in, out, counts[0], counts[1], arena.on_stream());
    });
    arena.download(4 * expected.size());
    ASSERT_TRUE(std::equal(expected.begin(), expected.end(), image)) << "round " << round;
  }
}

void check_batch(Communicator& comm, Arena& arena, int buffers, size_t max_count) {
  std::mt19937 random(buffers);
  std::vector<Buffer> batch;
  std::vector<int64_t> expected;
  auto* image = arena.image_as<int64_t>();
  for (int i = 0; i < buffers; ++i) {
    const size_t count = random() % 20 == 0 ? max_count : random() % 40;
    batch.push_back(arena.buffer<int64_t>(expected.size(), count));
    for (size_t j = 0; j <= count; ++j) {  // One more, as a guard.
      const auto base = static_cast<int64_t>(random());
      image[expected.size()] = base * (comm.rank() + 1);
      expected.push_back(base *
                         (j < count ? comm.size() * (comm.size() + 1) / 2 : comm.rank() + 1));
    }
  }
  arena.upload(expected.size() * 8, true);
  arena.run(comm, [&] { comm.allreduce_batch(batch, arena.on_stream({.async = true})).wait(); });
  arena.download(expected.size() * 8);
  EXPECT_TRUE(std::equal(expected.begin(), expected.end(), image)) << "a batch of " << buffers;
}

}  // namespace tutti::test
