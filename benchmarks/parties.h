#pragma once

#include "benchmarks/flags.h"
#include "collective/geometry.h"

namespace tutti::bench {

// Who gives and who takes. None for the calls that have no choice of algorithm of their own.
inline std::optional<std::pair<Party, Party>> parties_of(Kind kind) {
  using enum Party;
  switch (kind) {
    case Kind::allreduce:
      return {{all, all}};
    case Kind::broadcast:
      return {{root, all}};
    case Kind::reduce:
      return {{all, root}};
    case Kind::allgather:
      return {{owner, all}};
    case Kind::reduce_scatter:
      return {{all, owner}};
    case Kind::alltoall:
      return {{owner, owner}};
    case Kind::gather:
      return {{owner, root}};
    case Kind::scatter:
      return {{root, owner}};
    default:
      return std::nullopt;
  }
}

}  // namespace tutti::bench
