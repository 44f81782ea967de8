// Where the kernels' arguments hold pointers. CUDA tells only an argument's size, so that stands
// for its type.

#include <span>

#include "cuda/kernels/local.h"
#include "cuda/kernels/norm.h"
#include "cuda/kernels/relay.h"
#include "cuda/kernels/sendrecv.h"
#include "cuda/kernels/shared_gpu.h"
#include "cuda/kernels/simple.h"
#include "tests/virtual_gpus/state.h"

namespace tutti::test {

std::span<const void* const> find_pointers(std::span<const size_t> sizes, void** arguments) {
  using namespace cuda;
  thread_local std::vector<const void*> found;  // A test counts the allocations of a call.
  found.clear();
  const auto add = [&](const auto* first, size_t count) {
    found.insert(found.end(), first, first + count);
  };
  size_t messages = 0;
  for (size_t index = 0; index < sizes.size(); ++index) {
    const void* argument = arguments[index];
    if (messages > 0) {
      for (const MessageDesc& message :
           std::span(static_cast<const MessageDesc*>(argument), messages))
        found.push_back(message.data);
      continue;
    }
    switch (sizes[index]) {
      case sizeof(bool):
      case sizeof(SimpleSteps):
        break;
      case sizeof(void*):
        add(static_cast<const void* const*>(argument), 1);
        break;
      case sizeof(CollArgs): {
        const auto& args = *static_cast<const CollArgs*>(argument);
        found.insert(found.end(), {args.in, args.out});
        break;
      }
      case sizeof(Peers):
        add(static_cast<const Peers*>(argument)->scratch, kMaxLocalRanks);
        found.push_back(static_cast<const Peers*>(argument)->control);
        break;
      case sizeof(PeerPtrs):
        add(static_cast<const PeerPtrs*>(argument)->in, kMaxLocalRanks);
        add(static_cast<const PeerPtrs*>(argument)->out, kMaxLocalRanks);
        break;
      case sizeof(SharedGpuStep):
        found.push_back(static_cast<const SharedGpuStep*>(argument)->state);
        break;
      case sizeof(LocalReduceArgs):
        add(static_cast<const LocalReduceArgs*>(argument)->buffers, LocalReduceArgs::kMaxBuffers);
        break;
      case sizeof(PackArgs): {
        const auto& args = *static_cast<const PackArgs*>(argument);
        add(args.buffers, args.count);
        found.push_back(args.packed);
        break;
      }
      case sizeof(NormArgs): {
        const auto& args = *static_cast<const NormArgs*>(argument);
        found.insert(found.end(), {args.sum, args.residual, args.weight, args.out});
        break;
      }
      case sizeof(DynamicArgs): {
        const auto& args = *static_cast<const DynamicArgs*>(argument);
        found.insert(found.end(), {args.in_counts, args.out_counts});
        break;
      }
      case sizeof(RelayStep): {
        const auto& step = *static_cast<const RelayStep*>(argument);
        found.insert(found.end(), {step.in, step.out, step.dynamic.out_counts, step.outgoing});
        break;
      }
      case sizeof(BatchArgs): {
        const auto& batch = *static_cast<const BatchArgs*>(argument);
        for (const auto& buffer : std::span(batch.buffers, batch.count))
          found.push_back(buffer.data);
        break;
      }
      case sizeof(SendRecvArgs): {
        const auto& args = *static_cast<const SendRecvArgs*>(argument);
        for (const Direction& direction : std::span(args.directions, args.direction_count)) {
          found.insert(found.end(), {direction.own, direction.theirs, direction.state});
          messages = direction.end;
        }
        if (args.own_bytes > 0) found.insert(found.end(), {args.own_from, args.own_to});
        break;
      }
      default:
        violation(cudaErrorUnknown, "a kernel argument that arguments.cc does not list");
    }
  }
  return found;
}

}  // namespace tutti::test
