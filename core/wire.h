#pragma once

// Control messages as bytes. A type is sent as it lies in memory, or, if it has a member
// `fields(archive)`, as those fields. All ranks have the same byte order.

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "core/error.h"

namespace tutti {

class Writer {
 public:
  template <class... T>
  void operator()(const T&... values) {
    (put(values), ...);
  }
  std::string take() { return std::move(bytes_); }

 private:
  template <class T>
  void put(const T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
    } else if constexpr (requires { value.size(); }) {
      put(static_cast<uint32_t>(value.size()));
      for (const auto& item : value) put(item);
    } else {
      const_cast<T&>(value).fields(*this);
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
  template <class T>
  T read() {
    T value{};
    get(value);
    return value;
  }

 private:
  template <class T>
  void get(T& value) {
    if constexpr (std::is_trivially_copyable_v<T>) {
      need(sizeof value);
      std::memcpy(&value, bytes_.data(), sizeof value);
      bytes_.remove_prefix(sizeof value);
    } else if constexpr (requires { value.size(); }) {
      // Growing item by item keeps a false length from allocating more than the message holds.
      value.clear();
      for (auto left = read<uint32_t>(); left > 0; --left)
        value.push_back(read<typename T::value_type>());
    } else {
      value.fields(*this);
    }
  }
  void need(size_t bytes) const {
    if (bytes > bytes_.size()) fail(ErrorCode::system, "a control message is cut short");
  }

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
