#pragma once

// Buffer and ConstBuffer: typed views of the memory that a call reads or writes.

#include <cstddef>
#include <iterator>
#include <type_traits>

#include <tutti/types.h>

namespace tutti {

template <class Void>
class BasicBuffer;

namespace detail {

template <class T, class = void>
inline constexpr bool kHasDataType = false;
template <class T>
inline constexpr bool kHasDataType<T, std::void_t<decltype(DataTypeOf<T>::value)>> = true;

template <class T>
inline constexpr bool kIsPlain = std::is_trivially_copyable_v<T> &&
                                 (std::is_class_v<T> || std::is_enum_v<T>);
// So that `{buffers}` stays a list of buffers.
template <class Void>
inline constexpr bool kIsPlain<BasicBuffer<Void>> = false;

// Detects std::span and similar views by their `subspan` member.
template <class T, class = void>
inline constexpr bool kIsView = false;
template <class T>
inline constexpr bool kIsView<T, std::void_t<decltype(std::declval<T&>().subspan(0, 0))>> = true;

}  // namespace detail

/// A view of `count` elements in host or device memory. Use it as `Buffer` or `ConstBuffer`.
///
/// Plain structs and enums have no `DataType`. They are seen as bytes, and calls that reduce refuse
/// them.
template <class Void>
class BasicBuffer {
  template <class Count>
  using IfCount = std::enable_if_t<std::is_integral_v<Count>>;
  template <class T, class Bare = std::remove_cv_t<T>>
  using IfElement = std::enable_if_t<std::is_convertible_v<T*, Void*> &&
                                     (detail::kHasDataType<Bare> || detail::kIsPlain<Bare>)>;
  template <class Container>
  using ElementOf = std::remove_pointer_t<decltype(std::data(std::declval<Container&>()))>;

 public:
  template <class Count, class = IfCount<Count>>
  BasicBuffer(Void* data, Count count, DataType type) noexcept
      : data_(data), count_(static_cast<std::size_t>(count)), element_(element_of(type, 0)) {}

  template <class T, class Count, class = IfElement<T>, class = IfCount<Count>>
  BasicBuffer(T* data, Count count) noexcept : BasicBuffer(data, count, DataType::u8) {
    if constexpr (detail::kHasDataType<std::remove_cv_t<T>>) {
      element_ = element_of(DataTypeOf<std::remove_cv_t<T>>::value, 0);
    } else {
      count_ *= sizeof(T);
      element_ = element_of(DataType::u8, static_cast<std::uint32_t>(sizeof(T)));
    }
  }

  /// From a contiguous container, or any span. A temporary container does not compile: it would be
  /// destroyed before a stream reached the call.
  template <
      class Container, class = IfElement<ElementOf<Container>>,
      class = std::enable_if_t<std::is_lvalue_reference_v<Container> || detail::kIsView<Container>>>
  BasicBuffer(Container&& container) noexcept  // NOLINT(bugprone-forwarding-reference-overload)
      : BasicBuffer(std::data(container), std::size(container)) {}

  /// From one variable.
  template <class T, std::enable_if_t<std::is_convertible_v<T*, Void*> &&
                                          detail::kHasDataType<std::remove_cv_t<T>>,
                                      int> = 0>
  BasicBuffer(T& scalar) noexcept : BasicBuffer(&scalar, 1) {}

  template <class Other, class = std::enable_if_t<std::is_convertible_v<Other*, Void*>>>
  BasicBuffer(const BasicBuffer<Other>& other) noexcept
      : data_(other.data_), count_(other.count_), element_(other.element_) {}

  Void* data() const noexcept { return data_; }
  std::size_t count() const noexcept { return count_; }
  DataType type() const noexcept { return static_cast<DataType>(element_ & 0xff); }
  std::size_t bytes() const noexcept { return count_ * size_of(type()); }
  /// For a buffer of plain structs or enums, the size of one. Otherwise 0.
  std::size_t struct_size() const noexcept { return element_ >> 32; }
  /// The same bytes, as plain structs whose size is known only at run time, such as the rows of a
  /// matrix. Calls with a count for each rank then count those.
  BasicBuffer as_structs(std::uint32_t struct_size) const noexcept {
    BasicBuffer result(data_, bytes(), DataType::u8);
    result.element_ = element_of(DataType::u8, struct_size);
    return result;
  }

 private:
  template <class Other>
  friend class BasicBuffer;

  static constexpr std::uint64_t element_of(DataType type, std::uint32_t struct_size) noexcept {
    return static_cast<std::uint64_t>(type) | std::uint64_t{struct_size} << 32;
  }

  Void* data_;
  std::size_t count_;
  // One word, since a buffer is copied in words, and a load must wait for narrower stores.
  std::uint64_t element_;
};

using Buffer = BasicBuffer<void>;
using ConstBuffer = BasicBuffer<const void>;

}  // namespace tutti
