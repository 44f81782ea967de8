#pragma once

#include <cstddef>
#include <iterator>
#include <type_traits>

#include <tutti/types.h>

namespace tutti {

/// A view of `count` elements in host or device memory. Use it as `Buffer` or `ConstBuffer`.
template <class Void>
class BasicBuffer {
  template <class Count>
  using IfCount = std::enable_if_t<std::is_integral_v<Count>>;
  template <class T>
  using IfElement = std::enable_if_t<std::is_convertible_v<T*, Void*>,
                                     decltype(DataTypeOf<std::remove_cv_t<T>>::value)>;
  template <class Container>
  using ElementOf = std::remove_pointer_t<decltype(std::data(std::declval<Container&>()))>;

 public:
  template <class Count, class = IfCount<Count>>
  BasicBuffer(Void* data, Count count, DataType type) noexcept
      : data_(data), count_(static_cast<std::size_t>(count)), type_(type) {}

  template <class T, class Count, class = IfElement<T>, class = IfCount<Count>>
  BasicBuffer(T* data, Count count) noexcept
      : BasicBuffer(data, count, DataTypeOf<std::remove_cv_t<T>>::value) {}

  /// From a contiguous container. A temporary would be gone before a stream reached the call.
  template <class Container, class = IfElement<ElementOf<Container>>,
            class = std::enable_if_t<std::is_lvalue_reference_v<Container>>>
  BasicBuffer(Container&& container) noexcept  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicBuffer(std::data(container), std::size(container)) {}

  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  BasicBuffer(const BasicBuffer<Other>& other) noexcept
      : BasicBuffer(other.data(), other.count(), other.type()) {}

  Void* data() const noexcept { return data_; }
  std::size_t count() const noexcept { return count_; }
  DataType type() const noexcept { return type_; }
  std::size_t bytes() const noexcept { return count_ * size_of(type_); }

 private:
  Void* data_;
  std::size_t count_;
  DataType type_;
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

}  // namespace tutti
