#include "transport/rendezvous/pmi_client.h"

#include <charconv>

#include <fmt/format.h>

#include "core/error.h"

namespace tutti {
namespace {

constexpr size_t kMaxLine = 4 * kKiB;
// A PMI value is text of under 1,024 characters. So payloads are written in hexadecimal, and split
// into chunks with a key each.
constexpr size_t kPmiChunkBytes = 448;

std::string field_of(const std::string& line, std::string_view name) {
  const size_t at = line.find(fmt::format(" {}=", name));
  if (at == std::string::npos) return {};
  const size_t begin = at + name.size() + 2;
  return line.substr(begin, line.find(' ', begin) - begin);
}

}  // namespace

int PmiClient::identify(int id, const Countdown& deadline) {
  request(fmt::format("initack pmiid={}", id), "rc", deadline);
  // Three more lines follow the reply: the size, the rank and a debug flag.
  const std::string size = field_of(launcher_.read_line(kMaxLine, deadline), "size");
  launcher_.read_line(kMaxLine, deadline);
  launcher_.read_line(kMaxLine, deadline);
  return parse_integer("the size that the launcher gave", size, 1, kMaxRanks);
}

void PmiClient::init(const Countdown& deadline) {
  request("init pmi_version=1 pmi_subversion=1", "rc", deadline);
}

const std::string& PmiClient::kvs_name(const Countdown& deadline) {
  if (kvs_name_.empty()) kvs_name_ = request("get_my_kvsname", "kvsname", deadline);
  return kvs_name_;
}

std::string PmiClient::request(const std::string& command, std::string_view field,
                               const Countdown& deadline) {
  launcher_.write("cmd=" + command + "\n", deadline);
  const std::string line = launcher_.read_line(kMaxLine, deadline);
  const std::string code = field_of(line, "rc");
  if (!code.empty() && code != "0") launcher_.reject(in_quotes(line));
  return field_of(line, field);
}

// Each chunk starts with "+" if another follows, and otherwise with ".".
void PmiClient::put(const std::string& key, const std::string& value, const Countdown& deadline) {
  for (size_t at = 0; at == 0 || at < value.size(); at += kPmiChunkBytes) {
    std::string chunk = at + kPmiChunkBytes < value.size() ? "+" : ".";
    for (const unsigned char byte : value.substr(at, kPmiChunkBytes))
      chunk += fmt::format("{:02x}", byte);
    request(fmt::format("put kvsname={} key={}-{} value={}", kvs_name(deadline), key, at, chunk),
            "rc", deadline);
  }
}

std::string PmiClient::get(const std::string& key, const Countdown& deadline) {
  std::string value;
  for (size_t at = 0; at <= kMaxPayload; at += kPmiChunkBytes) {
    const std::string chunk = request(
        fmt::format("get kvsname={} key={}-{}", kvs_name(deadline), key, at), "value", deadline);
    for (size_t i = 1; i + 1 < chunk.size(); i += 2) {
      unsigned char byte = 0;
      std::from_chars(&chunk[i], &chunk[i] + 2, byte, 16);
      value += static_cast<char>(byte);
    }
    if (!chunk.starts_with('+')) return value;
  }
  launcher_.reject("a value that is too long");
}

void PmiClient::barrier(const Countdown& deadline) {
  try {
    request("barrier_in", "rc", deadline);
  } catch (const Error& error) {
    if (error.code() != ErrorCode::timeout) throw;
    fail(ErrorCode::timeout, "not all ranks connected in time; the launcher does not say which");
  }
}

void PmiClient::finalize() {
  try {
    request("finalize", "rc", Countdown(1s));
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): MPI_Finalize has done it.
  }
}

}  // namespace tutti
