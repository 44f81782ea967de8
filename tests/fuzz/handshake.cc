// Fuzzes the TLS handshake. A recorded handshake, replayed with or without changes, must never be
// accepted.

#include "tests/fuzz/feed.h"
#include "transport/sockets/tls.h"

namespace tutti::fuzz {
namespace {

const Key kKey = Key().derive("the job's");
constexpr const char* kIdentity = "3 77";

// Returns the bytes that the client sent, and those that the server sent.
std::array<std::string, 2> record_handshake() {
  const auto client_ends = socket_pair();
  const auto server_ends = socket_pair();
  Tls client(client_ends[0].get(), kKey, kIdentity);
  Tls server(server_ends[0].get(), kKey, "");
  std::array<std::string, 2> recorded;
  const auto relay = [](const Descriptor& from, const Descriptor& to, std::string& record) {
    std::array<char, 4096> bytes{};
    const size_t size = std::max<ssize_t>(recv(from.get(), bytes.data(), bytes.size(), 0), 0);
    record.append(bytes.data(), send(to.get(), bytes.data(), size, 0));
  };
  do {
    client.handshake();
    relay(client_ends[1], server_ends[1], recorded[0]);
    relay(server_ends[1], client_ends[1], recorded[1]);
  } while (!server.handshake());
  return recorded;
}

void run(std::string_view input) {
  static const std::array<std::string, 2> recorded = record_handshake();
  const bool as_client = (input[0] & 1) != 0;
  std::string bytes(input.substr(1));
  // The input is either the stream itself, or a list of (offset, byte) edits to the recording.
  if ((input[0] & 2) != 0) {
    bytes = recorded[as_client ? 1 : 0];
    for (size_t at = 1; at + 2 < input.size(); at += 3) {
      const size_t offset =
          static_cast<uint8_t>(input[at]) * 256U + static_cast<uint8_t>(input[at + 1]);
      bytes[offset % bytes.size()] = input[at + 2];
    }
  }
  const auto ends = socket_pair();
  feed(ends[1], bytes);
  ignore_errors([&] {
    if (Tls(ends[0].get(), kKey, as_client ? kIdentity : "").handshake()) std::abort();
  });
}

}  // namespace
}  // namespace tutti::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (size > 0) tutti::fuzz::run({data, size});
  return 0;
}
