// What a connection carries once it is up: the monitor's notices, and sends and receives.

#include "collective/health/watch.h"
#include "collective/pairs/sorter.h"
#include "core/wire.h"
#include "tests/fuzz/feed.h"

namespace tutti::fuzz {
namespace {

void hear_notices(std::string_view bytes, bool framed) {
  const auto health = std::make_shared<Health>(1, 3, 1s, false);
  Call call{Collective::allreduce};
  health->number(call);
  Watch watch(health, 0, {"a", "b", "c"}, {LogLevel::off}, [](const Notice&) {});
  if (bytes.size() % 4 == 0) {
    health->fail({ErrorCode::timeout, "", {1}});
    watch.begin_shrinking(0);
  }
  if (!framed) {
    for (Reader reader(bytes);; watch.tick()) watch.hear(reader.read<Notice>());
  }
  auto ends = socket_pair();
  feed(ends[1], bytes);
  FramedSocket socket(Connection(std::move(ends[0])), 1024);
  while (const auto frame = socket.receive()) watch.hear(decode<Notice>(*frame));
}

class Playback final : public Transport {
 public:
  explicit Playback(std::string_view bytes) : bytes_(bytes) {}
  bool reaches(int /*peer*/) const override { return true; }
  size_t send(int /*peer*/, Bytes head, Bytes body) override { return head.size + body.size; }
  size_t receive(int /*peer*/, void* data, size_t size) override {
    size = bytes_.copy(static_cast<char*>(data), size);
    bytes_.remove_prefix(size);
    return size;
  }

 private:
  std::string_view bytes_;
};

void sort_messages(std::string_view bytes) {
  Mesh mesh({nullptr, 0, {0, 1}}, {false, false}, std::make_unique<Playback>(bytes));
  Sorter sorter(mesh, 0, 2);
  Delivery delivery(nullptr, nullptr);
  std::vector<std::byte> small(8);
  std::vector<std::byte> large(20'000);
  delivery.items = {{{false, small.data(), small.size(), DataType::i8, 1, 0}, &delivery},
                    {{false, small.data(), small.size(), DataType::i8, 1, 1, true}, &delivery},
                    {{true, large.data(), large.size(), DataType::i8, 1, 0}, &delivery}};
  delivery.left = delivery.items.size();
  for (Delivery::Item& item : delivery.items) sorter.add(item);
  while (sorter.sweep(nullptr)) {
  }
}

}  // namespace
}  // namespace tutti::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace tutti::fuzz;
  if (size == 0) return 0;
  const std::string_view bytes(data + 1, size - 1);
  survive(
      [&] { (data[0] & 2) != 0 ? sort_messages(bytes) : hear_notices(bytes, (data[0] & 1) != 0); });
  return 0;
}
