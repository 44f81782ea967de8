// A stranger who has overheard a real handshake replays it with changes, and must never get in.

#include "tests/fuzz/feed.h"
#include "transport/sockets/tls.h"

namespace tutti::fuzz {
namespace {

const Key kKey = Key().derive("the job's");
constexpr const char* kIdentity = "3 77";

// What the caller said, and what it was answered.
std::array<std::string, 2> overhear() {
  const auto near = socket_pair();
  const auto far = socket_pair();
  Tls caller(near[0].get(), kKey, kIdentity);
  Tls callee(far[0].get(), kKey, "");
  std::array<std::string, 2> heard;
  const auto relay = [](const Descriptor& from, const Descriptor& to, std::string& record) {
    std::array<char, 4096> bytes{};
    const size_t size = std::max<ssize_t>(recv(from.get(), bytes.data(), bytes.size(), 0), 0);
    record.append(bytes.data(), send(to.get(), bytes.data(), size, 0));
  };
  do {
    caller.shake_hands();
    relay(near[1], far[1], heard[0]);
    relay(far[1], near[1], heard[1]);
  } while (!callee.shake_hands());
  return heard;
}

void run(std::string_view input) {
  static const std::array<std::string, 2> real = overhear();
  const bool answers = (input[0] & 1) != 0;
  std::string bytes(input.substr(1));
  // Else the input is a list of places, and of bytes to put there.
  if ((input[0] & 2) != 0) {
    bytes = real[answers ? 1 : 0];
    for (size_t at = 1; at + 2 < input.size(); at += 3) {
      const size_t place =
          static_cast<uint8_t>(input[at]) * 256U + static_cast<uint8_t>(input[at + 1]);
      bytes[place % bytes.size()] = input[at + 2];
    }
  }
  const auto ends = socket_pair();
  feed(ends[1], bytes);
  survive([&] {
    if (Tls(ends[0].get(), kKey, answers ? kIdentity : "").shake_hands()) std::abort();
  });
}

}  // namespace
}  // namespace tutti::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (size > 0) tutti::fuzz::run({data, size});
  return 0;
}
