#pragma once

// Who sends which bytes to whom. One description covers every collective, for host code and
// kernels alike:
//
//                 to all      to root   to owner
//   from all      allreduce   reduce    reduce-scatter
//   from root     broadcast             scatter
//   from owner    allgather   gather    alltoall

#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"

namespace tutti {

// Bytes of a buffer.
struct Range {
  size_t begin = 0;
  size_t size = 0;

  // What is left of `size` bytes from `at` on, up to `limit`.
  TUTTI_INLINE static size_t clip(size_t size, size_t at, size_t limit) {
    return at >= size ? 0 : size - at < limit ? size - at : limit;
  }

  // Shard `index` of `parts` equal ones, cut at multiples of `unit`. The last may be short or
  // empty.
  TUTTI_INLINE Range shard(size_t index, size_t parts, size_t unit) const {
    const size_t each = (size + parts * unit - 1) / (parts * unit) * unit;
    const size_t at = index * each < size ? index * each : size;
    return {begin + at, clip(size, at, each)};
  }
};

// Who sends, or who receives: all ranks, the root, or for each part the rank that owns it.
enum class Role : uint8_t { all, root, owner };

struct CollShape {
  Role from = Role::all;
  Role to = Role::all;
  uint8_t unit = 1;  // The size of an element, in bytes.
  int ranks = 1;
  int root = 0;
  size_t bytes = 0;                // Of the whole vector, or of the longest part.
  const size_t* bounds = nullptr;  // With uneven parts, where each starts: `ranks + 1` entries.
  size_t skip = 0;                 // For a chunk: its offset within each part,
  size_t stride = 0;               // and the distance between its packed parts.

  TUTTI_INLINE bool reduces() const { return from == Role::all; }
  TUTTI_INLINE bool has_parts() const { return from == Role::owner || to == Role::owner; }
  TUTTI_INLINE bool is_allreduce() const { return from == Role::all && to == Role::all; }
  TUTTI_INLINE bool is_broadcast() const { return from == Role::root && to == Role::all; }
  TUTTI_INLINE bool is_alltoall() const { return from == Role::owner && to == Role::owner; }
  TUTTI_INLINE bool is_source(int rank) const { return from != Role::root || rank == root; }
  TUTTI_INLINE bool is_target(int rank) const { return to != Role::root || rank == root; }

  TUTTI_INLINE size_t whole_bytes() const { return has_parts() ? ranks * bytes : bytes; }
  TUTTI_INLINE Range part(int rank) const {
    if (bounds == nullptr) return {rank * (stride != 0 ? stride : bytes), bytes};
    return {stride != 0 ? rank * stride : bounds[rank],
            Range::clip(bounds[rank + 1] - bounds[rank], skip, bytes)};
  }

  // What `source` sends to `target`: its offset in the source's input, and in the target's output.
  TUTTI_INLINE size_t in_offset(int target) const {
    return to == Role::owner ? part(target).begin : 0;
  }
  TUTTI_INLINE size_t out_offset(int source) const {
    return from == Role::owner ? part(source).begin : 0;
  }
  TUTTI_INLINE size_t length(int source, int target) const {
    return has_parts() ? part(from == Role::owner ? source : target).size : bytes;
  }

  // The same collective on bytes [at, at + chunk_bytes) of every part, packed into bounded buffers.
  TUTTI_INLINE CollShape chunk(size_t at, size_t chunk_bytes) const {
    CollShape result = *this;
    result.bytes = Range::clip(bytes, at, chunk_bytes);
    result.skip = skip + at;
    result.stride = (result.bytes + kAlignment - 1) / kAlignment * kAlignment;
    return result;
  }
  // How many parts a rank's input and output hold.
  TUTTI_INLINE int in_parts() const { return to == Role::owner ? ranks : 1; }
  TUTTI_INLINE int out_parts() const { return from == Role::owner ? ranks : 1; }

  // Calls `visit(offset in the user's buffer, offset in the packed one, bytes, part)` for each
  // range of `rank`'s input that lies in `chunk`.
  template <class Visit>
  void for_each_input(int rank, const CollShape& chunk, Visit visit) const {
    for (int target = 0; target < in_parts() && is_source(rank); ++target) {
      if (const size_t size = chunk.length(rank, target)) {
        visit(in_offset(target) + chunk.skip - skip, chunk.in_offset(target), size, target);
      }
    }
  }
  template <class Visit>
  void for_each_output(int rank, const CollShape& chunk, Visit visit) const {
    for (int source = 0; source < out_parts() && is_target(rank); ++source) {
      if (const size_t size = chunk.length(source, rank)) {
        visit(out_offset(source) + chunk.skip - skip, chunk.out_offset(source), size, source);
      }
    }
  }

  // The longest chunk of which `parts` fit in `capacity` bytes.
  TUTTI_INLINE static size_t chunk_bytes_for(size_t capacity, size_t parts) {
    const size_t chunk_bytes = capacity / parts / kAlignment * kAlignment;
    return chunk_bytes > 0 ? chunk_bytes : kAlignment;
  }

  static constexpr size_t kAlignment = 16;
};

}  // namespace tutti
