#include "benchmarks/pattern.h"

#include <bit>
#include <cstring>

#include "benchmarks/small_floats.h"

namespace tutti::bench {
namespace {

constexpr size_t kPeriod = 4099;

uint64_t mix_bits(uint64_t value) { return (value ^ value >> 31) * 0x9e3779b97f4a7c15ULL >> 33; }

uint64_t encode(DataType type, double value) {
  if (type == DataType::f64) return std::bit_cast<uint64_t>(value);
  if (type == DataType::f32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  if (type == DataType::boolean) return value != 0 ? 1 : 0;
  return type >= DataType::f8e4m3 ? SmallFloat::of(type).encode(value)
                                  : static_cast<uint64_t>(value);
}

}  // namespace

// `source` numbers the input buffers of all ranks: rank * buffers per rank + buffer.
int Pattern::input(int source, size_t index) const {
  const size_t sources = row_.ranks * row_.ins.size();
  const uint64_t position = mix_bits(index % kPeriod + kPeriod * (call_ + 1ULL));
  const auto random = static_cast<int>(mix_bits(position * 4096 + source) % 1000);
  const bool narrow = size_of(row_.type) < 4 || row_.compression != Compression::none;
  if (row_.type == DataType::boolean) return random % 2;
  if (!row_.reduces() || row_.op >= Op::min) return narrow ? random % 8 : random;
  if (!narrow && row_.op != Op::product) return random;
  // To keep the result exact, at most three sources contribute at each index. The others hold the
  // identity of the operation.
  const bool contributes = (position + source) % sources < 3;
  return row_.op == Op::product ? (contributes ? 1 + random % 2 : 1)
                                : (contributes ? random % 3 : 0);
}

double Pattern::reduced(size_t index) const {
  const int sources = row_.ranks * static_cast<int>(row_.ins.size());
  int64_t total = input(0, index);
  for (int source = 1; source < sources; ++source) {
    const int64_t next = input(source, index);
    const std::array results{total + next,          total + next,          total * next,
                             std::min(total, next), std::max(total, next), total & next,
                             total | next,          total ^ next};
    total = results.at(static_cast<size_t>(row_.op));
  }
  return static_cast<double>(total) / (row_.op == Op::avg ? sources : 1);
}

std::vector<std::byte> Pattern::period(const std::function<double(size_t)>& value) const {
  const size_t element_bytes = size_of(row_.type);
  std::vector<std::byte> bytes(std::min(kPeriod, 3 * row_.count * row_.ranks) * element_bytes);
  for (size_t i = 0; i < bytes.size() / element_bytes; ++i) {
    const uint64_t bits = encode(row_.type, value(i));
    std::memcpy(&bytes[i * element_bytes], &bits, element_bytes);
  }
  return bytes;
}

void Pattern::fill(int buffer, std::byte* data) const {
  const auto repeated = period(
      [&](size_t i) { return input(row_.rank * static_cast<int>(row_.ins.size()) + buffer, i); });
  const size_t bytes = row_.in().bytes();
  for (size_t at = 0; at < bytes; at += repeated.size())
    std::memcpy(data + at, repeated.data(), std::min(repeated.size(), bytes - at));
}

// The residual and the sum are exact, so the result may be off only by its own rounding.
size_t Pattern::count_wrong_in_norm(const std::byte* data) const {
  const size_t element_bytes = size_of(row_.type);
  const double tolerance = row_.type == DataType::f32 ? 1e-5 : 1. / 255;
  std::vector<double> sums(kPeriod);
  std::vector<double> weights(kPeriod);
  for (size_t i = 0; i < kPeriod; ++i) {
    sums[i] = reduced(i) + input(row_.rank, row_.count + i);
    weights[i] = input(row_.rank, 2 * row_.count + i);
  }
  size_t wrong = 0;
  for (size_t first = 0; first < row_.count; first += row_.row_length) {
    double squares = 0;
    for (size_t i = first; i < first + row_.row_length; ++i)
      squares += std::pow(sums[i % kPeriod], 2);
    const double rms = std::sqrt(squares / static_cast<double>(row_.row_length) + Case::kEpsilon);
    for (size_t i = first; i < first + row_.row_length; ++i) {
      uint32_t bits = 0;
      std::memcpy(&bits, data + i * element_bytes, element_bytes);
      const double found = row_.type == DataType::f32 ? std::bit_cast<float>(bits)
                                                      : SmallFloat::of(row_.type).decode(bits);
      const double expected = sums[i % kPeriod] / rms * weights[(i - first) % kPeriod];
      wrong += std::abs(found - expected) <= tolerance * expected ? 0 : 1;
    }
  }
  return wrong;
}

size_t Pattern::count_wrong(const std::byte* data) const {
  if (row_.is_norm()) return count_wrong_in_norm(data);
  const size_t element_bytes = size_of(row_.type);
  const size_t part_bytes = row_.count_for(row_.rank) * element_bytes;
  const size_t offset = row_.in_parts() > 1 ? row_.offset_for(row_.rank) : 0;
  size_t wrong = 0;
  for (int part = 0; part < static_cast<int>(row_.out_parts()); ++part, data += part_bytes) {
    const int source = row_.kind == Kind::sendrecv ? (row_.rank + row_.ranks - 1) % row_.ranks
                       : row_.kind == Kind::broadcast || row_.kind == Kind::scatter
                           ? row_.root * static_cast<int>(row_.ins.size())
                           : part;
    const auto repeated = period(
        [&](size_t i) { return row_.reduces() ? reduced(offset + i) : input(source, offset + i); });
    for (size_t at = 0; at < part_bytes; at += repeated.size()) {
      const size_t size = std::min(repeated.size(), part_bytes - at);
      if (std::memcmp(data + at, repeated.data(), size) == 0) continue;
      for (size_t i = 0; i < size; i += element_bytes)
        wrong += std::memcmp(data + at + i, &repeated[i], element_bytes) != 0 ? 1 : 0;
    }
  }
  return wrong;
}

}  // namespace tutti::bench
