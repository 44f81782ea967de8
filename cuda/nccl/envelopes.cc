#include "cuda/nccl/envelopes.h"

#include "collective/health/diagnosis.h"
#include "core/types.h"

namespace tutti::cuda {
namespace {

struct DeviceEnvelope {
  uint64_t bytes;
  int32_t type;
  int32_t tag;

  bool operator==(const DeviceEnvelope&) const = default;

  static DeviceEnvelope of(const P2pOp& op) {
    return {op.bytes, static_cast<int32_t>(op.type), op.tag};
  }
  std::string describe() const {
    if (is_internal_tag(tag)) return "a part of an alltoallv";
    const auto kind = static_cast<DataType>(type);
    return fmt::format("{} x {} with tag {}", name(kind), bytes / size_of(kind), tag);
  }
};

}  // namespace

void compare_envelopes(P2pEngine& host_p2p, const Call& call, std::span<const P2pOp> ops, int tag,
                       int rank) {
  std::vector<DeviceEnvelope> envelopes(ops.size());
  std::vector<P2pOp> host_ops(ops.size());
  for (size_t i = 0; i < ops.size(); ++i) {
    envelopes[i] = DeviceEnvelope::of(ops[i]);
    host_ops[i] = {ops[i].sending,      reinterpret_cast<std::byte*>(&envelopes[i]),
                   sizeof envelopes[i], DataType::u8,
                   ops[i].peer,         tag};
  }
  if (!ops.empty()) host_p2p.submit(host_ops, call.timeout, false);

  for (size_t i = 0; i < ops.size(); ++i) {
    const DeviceEnvelope& sent = envelopes[i];
    const DeviceEnvelope expected = DeviceEnvelope::of(ops[i]);
    const int peer = ops[i].peer;
    if (sent == expected) continue;
    if (!call.is_message() && sent.tag == expected.tag)
      throw unpaired_counts(call, peer, sent.bytes, rank, expected.bytes);
    throw Error(
        ErrorCode::mismatch,
        fmt::format("ranks disagree on a device message: rank {} sends {} to rank {}, which "
                    "expects {}",
                    peer, sent.describe(), rank, expected.describe()),
        {std::min(peer, rank), std::max(peer, rank)});
  }
}

}  // namespace tutti::cuda
