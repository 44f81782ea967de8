// Fuzzes what a rendezvous reads: a store's values, the ranks' payloads, and a launcher's replies.

#include "collective/job.h"
#include "core/wire.h"
#include "tests/fuzz/feed.h"
#include "transport/rendezvous/pmi_client.h"
#include "transport/rendezvous/torch_store.h"

namespace tutti::fuzz {
namespace {

constexpr int kRequests = 8;  // Nobody reads them, so they must fit in the socket.

class JunkStore final : public Store {
 public:
  explicit JunkStore(std::string_view bytes) : bytes_(bytes) {}
  void set(const std::string& /*key*/, const std::string& /*value*/) override {}
  std::optional<std::string> get(const std::string& /*key*/) override {
    return std::string(bytes_);
  }

 private:
  std::string_view bytes_;
};

void run(char kind, std::string_view bytes) {
  auto ends = socket_pair();
  feed(ends[1], bytes);
  const Countdown deadline(1s);
  switch (kind & 7) {
    case 0:
    case 1:
      store_rendezvous({kind & 1, 2, 0ms}, std::make_shared<JunkStore>(bytes))->exchange("payload");
      break;
    case 2: {
      TorchStore store(std::move(ends[0]), deadline);
      for (int i = 0; i < kRequests; ++i) store.get("key");
      break;
    }
    case 3: {
      PmiClient client(std::move(ends[0]));
      if ((kind & 8) != 0) client.identify(0, deadline);
      client.init(deadline);
      for (int i = 0; i < kRequests; ++i) client.get("key", deadline);
      break;
    }
    default:
      for (const auto& interface : decode<Endpoint>(bytes).interfaces) {
        for (const Address& address : interface) address.describe();
      }
  }
}

}  // namespace
}  // namespace tutti::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  if (size > 0)
    tutti::fuzz::ignore_errors([&] { tutti::fuzz::run(data[0], {data + 1, size - 1}); });
  return 0;
}
