#pragma once

// Control messages as bytes. A type with a member `fields(archive)` is sent field by field, and a
// trivially copyable type as its raw bytes. All ranks have the same byte order.

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/error.h"

namespace tutti {

class Writer {
 public:
  template <class... T>
  void operator()(const T&... values) {
    (put(values), ...);
  }
  // Writes `size` bytes. Only the Reader checks them against `room`, the capacity of the field.
  void raw(const void* data, size_t size, size_t /*room*/) {
    bytes_.append(static_cast<const char*>(data), size);
  }
  std::string take() { return std::move(bytes_); }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (requires { const_cast<T&>(value).fields(*this); }) {
      const_cast<T&>(value).fields(*this);
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      raw(&value, sizeof value, sizeof value);
    } else {
      put(static_cast<uint32_t>(value.size()));
      if constexpr (std::is_same_v<T, std::string>)
        bytes_ += value;
      else if constexpr (std::is_same_v<T, std::vector<uint64_t>>)
        bytes_.append(reinterpret_cast<const char*>(value.data()), 8 * value.size());
      else
        for (const auto& item : value) put(item);
    }
  }

  std::string bytes_;
};

// Throws on a message that ends too soon.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  template <class... T>
  void operator()(T&... values) {
    (get(values), ...);
  }
  void raw(void* data, size_t size, size_t room) {
    if (size > room) fail(ErrorCode::system, "a control message has a field that is too long");
    take(size).copy(static_cast<char*>(data), size);
  }
  bool is_at_end() const { return bytes_.empty(); }

  template <class T>
  T read() {
    T value{};
    get(value);
    return value;
  }

 private:
  template <class T>
  void get(T& value) {
    if constexpr (requires { value.fields(*this); }) {
      value.fields(*this);
    } else if constexpr (std::is_same_v<T, bool>) {
      value = read<char>() != 0;
    } else if constexpr (std::is_trivially_copyable_v<T>) {
      raw(&value, sizeof value, sizeof value);
    } else if constexpr (std::is_same_v<T, std::string>) {
      value = take(read<uint32_t>());
    } else if constexpr (std::is_same_v<T, std::vector<uint64_t>>) {
      const std::string_view words = take(size_t{8} * read<uint32_t>());
      value.resize(words.size() / 8);
      words.copy(reinterpret_cast<char*>(value.data()), words.size());
    } else {
      // Growing item by item keeps a false length from allocating more than the message holds.
      value.clear();
      const auto count = read<uint32_t>();
      if (count > kMaxList) fail(ErrorCode::system, "a control message has too long a list");
      while (value.size() < count) value.push_back(read<typename T::value_type>());
    }
  }
  std::string_view take(size_t bytes) {
    if (bytes > bytes_.size()) fail(ErrorCode::system, "a control message is cut short");
    return std::exchange(bytes_, bytes_.substr(bytes)).substr(0, bytes);
  }

  static constexpr uint32_t kMaxList = 1 << 16;  // An entry for each rank.
  std::string_view bytes_;
};

template <class... T>
std::string encode(const T&... values) {
  Writer writer;
  writer(values...);
  return writer.take();
}

template <class T>
T decode(std::string_view bytes) {
  return Reader(bytes).read<T>();
}

template <class T>
std::vector<T> decode_each(const std::vector<std::string>& messages) {
  std::vector<T> values;
  values.reserve(messages.size());
  for (const std::string& message : messages) values.push_back(decode<T>(message));
  return values;
}

}  // namespace tutti
