#include "collective/call.h"

#include <array>

namespace tutti {
namespace {

struct Traits {
  const char* name;
  bool has_data = false;
  bool has_op = false;
  bool has_root = false;
};

const Traits& traits(Collective collective) {
  static constexpr std::array<Traits, 18> kTraits{{
      {"a call refused for a bad argument"},
      {"allreduce", true, true},
      {"broadcast", true, false, true},
      {"reduce", true, true, true},
      {"allgather", true},
      {"reduce_scatter", true, true},
      {"gather", true, false, true},
      {"scatter", true, false, true},
      {"alltoall", true},
      {"barrier"},
      {"allreduce_batch", true, true},
      {"allreduce_rms_norm", true},
      {"alltoallv_dynamic", true},
      {"allocate"},
      {"register_memory"},
      {"prepare"},
      {"split"},
      {"connect"},
  }};
  const auto index = static_cast<size_t>(collective);
  return kTraits[index < kTraits.size() ? index : 0];
}

// For a call whose `counts` is not 0.
std::string describe_counts(const Call& call) {
  if (call.collective == Collective::alltoall) return "a count for each peer";
  if (call.collective == Collective::allreduce_rms_norm)
    return fmt::format("rows of {}, epsilon {}", call.counts, call.epsilon);
  if (call.collective != Collective::allreduce && call.collective != Collective::broadcast)
    return fmt::format("counts hashing to {:08x}", static_cast<uint32_t>(call.counts));
  if (call.counts == Call::kReplicas) return "with replicas";
  return fmt::format("with {} replica(s)", call.counts - Call::kReplicas);
}

}  // namespace

const char* name(Collective collective) { return traits(collective).name; }

Collective collective_named(std::string_view text) {
  auto index = static_cast<int>(Collective::connect);
  while (index > 0 && name(static_cast<Collective>(index)) != text) --index;
  return static_cast<Collective>(index);
}

std::string describe_arguments(const Call& call) {
  const bool is_alltoallv = call.collective == Collective::alltoall && call.counts != 0;
  const Traits& has = traits(call.collective);
  std::string text;
  const auto add = [&](const std::string& part) { text += (text.empty() ? "" : ", ") + part; };
  const bool is_dynamic = call.collective == Collective::alltoallv_dynamic;
  if (is_alltoallv || (is_dynamic && call.count == 1))
    add(name(call.type));
  else if (is_dynamic)
    add(fmt::format("elements of {} bytes", call.count));
  else if (has.has_data)
    add(fmt::format("{} x {}", name(call.type), call.count));
  if (call.subtype != 0) add(fmt::format("subtype {}", call.subtype));
  if (has.has_op) add(call.op == kUserOp ? "own function" : name(call.op));
  if (has.has_root) add(fmt::format("root {}", call.root));
  if (call.compression != Compression::none)
    add(fmt::format("compressed to {}", name(call.compression)));
  if (call.on_device) add("on the device");
  if (call.counts != 0) add(describe_counts(call));
  if (call.in_region != 0) add(fmt::format("input registered by call {}", call.in_region));
  if (call.out_region != 0) add(fmt::format("output registered by call {}", call.out_region));
  return text;
}

std::string describe(const Call& call) {
  const std::string arguments = describe_arguments(call);
  return fmt::format("call {} ({}{}{})", call.sequence, name(call.collective),
                     arguments.empty() ? "" : ": ", arguments);
}

bool needs_every_rank(const Call& call) {
  // With per-rank counts, a rank may have no data to wait for. The `connect` call of a communicator
  // made by a split has no barrier.
  return !traits(call.collective).has_root && call.collective != Collective::connect &&
         (call.counts == 0 || call.collective == Collective::allreduce_batch ||
          call.collective == Collective::allreduce_rms_norm);
}

const char* first_difference(const Call& a, const Call& b) {
  if (a.collective != b.collective) return "collective";
  if (a.type != b.type || a.subtype != b.subtype) return "type";
  if (a.count != b.count) return "count";
  if (a.op != b.op) return "operation";
  if (a.root != b.root) return "root";
  if (a.on_device != b.on_device) return "memory kind (host or device)";
  if (a.compression != b.compression) return "compression";
  if (a.counts != b.counts)
    return a.collective == Collective::allreduce_rms_norm ? "row length" : "counts";
  if (std::bit_cast<uint32_t>(a.epsilon) != std::bit_cast<uint32_t>(b.epsilon)) return "epsilon";
  if (a.in_region != b.in_region || a.out_region != b.out_region) return "registered memory";
  return nullptr;
}

}  // namespace tutti
