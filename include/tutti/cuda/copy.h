#pragma once

// Typed copies, destination first. With a stream a copy is queued there; without one it follows
// the work on CUDA's default stream, and is done on return. A host pointer in place of a device
// pointer, or the reverse, throws `invalid_argument`.

#include <algorithm>
#include <cstddef>
#include <iterator>
#include <memory>
#include <type_traits>

#include <tutti/export.h>
#include <tutti/options.h>

namespace tutti::cuda {
namespace detail {

/// Throws if the product overflows.
TUTTI_API std::size_t bytes_of(std::size_t count, std::size_t element);
TUTTI_API void copy(void* to, bool to_device, const void* from, bool from_device, std::size_t bytes,
                    StreamView stream);

template <class T>
void copy(T* to, bool to_device, const T* from, bool from_device, std::size_t count,
          StreamView stream) {
  static_assert(std::is_trivially_copyable_v<T>);
  copy(static_cast<void*>(to), to_device, from, from_device, bytes_of(count, sizeof(T)), stream);
}

}  // namespace detail

template <class T>
void copy_to_device(T* to, const T* from, std::size_t count, StreamView stream = {}) {
  detail::copy(to, true, from, false, count, stream);
}

template <class T>
void copy_to_host(T* to, const T* from, std::size_t count, StreamView stream = {}) {
  detail::copy(to, false, from, true, count, stream);
}

/// Within one GPU, or between two.
template <class T>
void copy_on_device(T* to, const T* from, std::size_t count, StreamView stream = {}) {
  detail::copy(to, true, from, true, count, stream);
}

/// From any range of forward iterators. Returns the end of what it wrote.
template <class T, class Iterator>
T* copy_range_to_device(T* to, Iterator first, Iterator last) {
  const auto count = static_cast<std::size_t>(std::distance(first, last));
  const auto staged = std::make_unique<T[]>(count);
  std::copy(first, last, staged.get());
  copy_to_device(to, staged.get(), count);
  return to + count;
}

/// To any output iterator. Returns the end of what it wrote.
template <class Iterator, class T>
Iterator copy_range_to_host(Iterator to, const T* first, const T* last) {
  const auto count = static_cast<std::size_t>(last - first);
  const auto staged = std::make_unique<T[]>(count);
  copy_to_host(staged.get(), first, count);
  return std::copy_n(staged.get(), count, to);
}

}  // namespace tutti::cuda
