#pragma once

// Takes the place of the library's header of this name.

#include <chrono>
#include <memory>
#include <tuple>

namespace tutti::cuda {

template <auto Kernel, class... Parameters, size_t... I>
emulator::Kernel describe_kernel(void (* /*type*/)(Parameters...), std::index_sequence<I...>) {
  return {{sizeof(Parameters)...}, [](void** arguments) -> std::function<void()> {
            const auto copies = std::make_shared<std::tuple<Parameters...>>(
                *static_cast<Parameters*>(arguments[I])...);
            return [copies] { Kernel(std::get<I>(*copies)...); };
          }};
}

template <class... Parameters>
auto indices_of(void (* /*kernel*/)(Parameters...)) {
  return std::index_sequence_for<Parameters...>();
}

template <auto Kernel>
const void* entry_of() {
  static const auto* kernel =
      new emulator::Kernel(describe_kernel<Kernel>(Kernel, indices_of(Kernel)));
  return kernel;
}

inline uint64_t nanoseconds() {
  emulator::poll();
  return std::chrono::steady_clock::now().time_since_epoch().count();
}

inline void jitter() { emulator::jitter(); }

// Another thread may run between the halves.
inline void store_halves(uint4* to, ulonglong2 halves) {
  emulator::note_access(to, sizeof halves, true);
  __atomic_store_n(reinterpret_cast<uint64_t*>(to), halves.x, __ATOMIC_RELAXED);
  emulator::jitter();
  __atomic_store_n(reinterpret_cast<uint64_t*>(to) + 1, halves.y, __ATOMIC_RELAXED);
}

inline ulonglong2 load_halves(const uint4* from) {
  emulator::poll();
  return {__atomic_load_n(reinterpret_cast<const uint64_t*>(from), __ATOMIC_RELAXED),
          __atomic_load_n(reinterpret_cast<const uint64_t*>(from) + 1, __ATOMIC_RELAXED)};
}

inline void prefetch_to_l2(uintptr_t /*begin*/, unsigned /*bytes*/) {}

inline void join_cluster() {}
using emulator::gather_in_cluster;

}  // namespace tutti::cuda
