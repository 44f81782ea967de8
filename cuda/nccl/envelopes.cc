#include "cuda/nccl/envelopes.h"

#include "collective/health/diagnosis.h"
#include "core/types.h"
#include "cuda/p2p/tags.h"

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
    if (tag < 0) return "a part of an alltoallv";
    const auto kind = static_cast<DataType>(type);
    return fmt::format("{} x {} with tag {}", name(kind), bytes / size_of(kind), tag);
  }
};

}  // namespace

void Envelopes::push(std::span<const P2pOp> ops, int rank) {
  std::vector<P2pOp> remote;
  std::copy_if(ops.begin(), ops.end(), std::back_inserter(remote),
               [&](const P2pOp& op) { return op.peer != rank; });
  const std::lock_guard lock(mutex_);
  exchanges_.push_back(std::move(remote));
}

void Envelopes::compare(P2pEngine& host_p2p, const Call& call, int rank) {
  std::unique_lock lock(mutex_);
  const std::vector<P2pOp> ops = std::move(exchanges_.front());
  exchanges_.pop_front();
  lock.unlock();

  std::vector<DeviceEnvelope> envelopes(ops.size());
  std::vector<P2pOp> host_ops(ops.size());
  for (size_t i = 0; i < ops.size(); ++i) {
    envelopes[i] = DeviceEnvelope::of(ops[i]);
    host_ops[i] = {ops[i].sending,      reinterpret_cast<std::byte*>(&envelopes[i]),
                   sizeof envelopes[i], DataType::u8,
                   ops[i].peer,         kEnvelopeTag};
  }
  if (!ops.empty()) host_p2p.submit(host_ops, call.timeout, false);

  for (size_t i = 0; i < ops.size(); ++i) {
    const DeviceEnvelope& sent = envelopes[i];
    const DeviceEnvelope expected = DeviceEnvelope::of(ops[i]);
    const int peer = ops[i].peer;
    if (sent == expected) continue;
    if (sent.tag < 0 && sent.tag == expected.tag)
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
