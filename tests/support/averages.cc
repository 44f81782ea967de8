#include <array>
#include <cmath>
#include <cstring>

#include "tests/support/checks.h"
#include "tests/support/reference.h"

namespace tutti::test {
namespace {

struct Format {
  DataType type;
  double largest;
  double smallest;  // Above zero.
  double epsilon;
};

constexpr std::array<Format, 6> kFormats{
    {{DataType::f8e4m3, 448, 0x1p-9, 0x1p-3},
     {DataType::f8e5m2, 57344, 0x1p-16, 0x1p-2},
     {DataType::f16, 65504, 0x1p-24, 0x1p-10},
     {DataType::bf16, 0x1.fep127, 0x1p-133, 0x1p-7},
     {DataType::f32, 0x1.fffffep127, 0x1p-149, 0x1p-23},
     {DataType::f64, 0x1.fffffffffffffp1023, 0x1p-1074, 0x1p-52}}};

enum class Extreme { top, bottom, large, mixed, infinite, tiny, count };

double input(const Format& format, size_t index, int source) {
  switch (static_cast<Extreme>(index % static_cast<size_t>(Extreme::count))) {
    case Extreme::top:
      return format.largest;
    case Extreme::bottom:
      return -format.largest;
    case Extreme::large:
      return format.largest / static_cast<double>(1 << (index / 6 + source) % 3);
    case Extreme::mixed:
      return source % 3 == 2 ? -format.largest : format.largest;
    case Extreme::infinite:
      return source == 1 && format.type != DataType::f8e4m3 ? -INFINITY : -1;
    default:
      return 4 * format.smallest;
  }
}

void check_format(Communicator& comm, Arena& arena, const Format& format, size_t count,
                  int replicas, bool keeps_tiny) {
  const size_t unit = size_of(format.type);
  const int sources = comm.size() * replicas;
  std::vector<Replica> buffers;
  for (int replica = 0; replica < replicas; ++replica) {
    buffers.push_back({{arena.data + replica * count * unit, count, format.type}});
    for (size_t i = 0; i < count; ++i) {
      const uint64_t bits = encode(format.type, input(format, i, comm.rank() * replicas + replica));
      std::memcpy(arena.image + (replica * count + i) * unit, &bits, unit);
    }
  }
  arena.upload(replicas * count * unit);
  const Options options = arena.on_stream({.op = Op::avg});
  replicas == 1 ? comm.allreduce(buffers[0].buffer, options)
                : comm.allreduce_multi(buffers, options);
  arena.download(replicas * count * unit);

  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = 0;
    std::memcpy(&bits, arena.image + ((replicas - 1) * count + i) * unit, unit);
    const double got = decode(format.type, bits);
    long double exact = 0;
    for (int source = 0; source < sources; ++source)
      exact += static_cast<long double>(input(format, i, source)) / sources;
    const bool is_tiny = static_cast<Extreme>(i % 6) == Extreme::tiny;
    const double tolerance = is_tiny ? (keeps_tiny ? 3 : 4.5) * format.smallest
                                     : format.largest * std::min(0.45, sources * format.epsilon);
    ASSERT_TRUE(std::isinf(exact) ? got == exact : std::fabs(got - exact) <= tolerance)
        << name(format.type) << " x " << count << ", " << replicas << " replica(s): element " << i
        << " is " << got << ", not " << exact;
  }
}

}  // namespace

void check_extreme_averages(Communicator& comm, Arena& arena, size_t count, int replicas,
                            bool keeps_tiny) {
  for (const Format& format : kFormats)
    check_format(comm, arena, format, count, replicas, keeps_tiny);
}

}  // namespace tutti::test
