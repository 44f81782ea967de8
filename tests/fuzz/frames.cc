// Fuzzes what an established connection carries: the monitors' frames, and point-to-point messages.

#include "collective/health/monitor.h"
#include "collective/p2p/protocol.h"
#include "tests/fuzz/feed.h"
#include "transport/sockets/framed_socket.h"

namespace tutti::fuzz {
namespace {

// A network with one link, from rank 1, which delivers the frames that are pushed.
class ScriptedNetwork final : public MonitorNetwork {
 public:
  void push_frame(std::string frame) {
    events_.push_back({Event::Kind::frame, 1, 1, std::move(frame)});
  }

  void dial(int /*rank*/) override {}
  void send(LinkId /*link*/, std::string_view /*frame*/) override {}
  void close(LinkId /*link*/) override {}
  void collect(std::vector<Event>& events) override { events = std::exchange(events_, {}); }

 private:
  std::vector<Event> events_{{Event::Kind::accepted, 1, 1}};
};

// Random bytes would rarely decode, or name the watched communicator. So the input only fills in
// the fields of a valid statement, with small values.
std::string frame_from(Reader& reader) {
  const auto small = [&] { return uint64_t{reader.read<uint8_t>()}; };
  Statement statement{{small() % 2, static_cast<Topic>(small() % 16), small() % 4, small() % 4},
                      {static_cast<int>(small() % 4), static_cast<int>(small() % 3)}};
  statement.priority = static_cast<int32_t>(small() % 5) - 1;
  statement.payload.resize(small());
  reader.raw(statement.payload.data(), statement.payload.size(), statement.payload.size());
  return encode(false, true, false, uint32_t{1}, statement);
}

void fuzz_monitor(std::string_view bytes, bool framed) {
  ScriptedNetwork network;
  const auto layout = std::make_shared<JobLayout>(JobLayout{{"a", "b", "c"}, {0, 0, 2}});
  Monitor monitor(0, layout, network, {LogLevel::off});
  const auto members = Membership::whole_job(3);
  const auto health = std::make_shared<Health>(1, members, 1s, false);
  Call call{Collective::allreduce};
  health->number(call);
  monitor.watch(health, 0, false);
  if (bytes.size() % 4 == 0) {
    monitor.begin_shrink(*health, std::make_shared<ShrinkChain>(ShrinkChain{
                                      {}, std::make_shared<Health>(0, members, 1s, false)}));
  }
  Deadline now{};
  const auto deliver = [&](std::string frame) {
    network.push_frame(std::move(frame));
    for (int i = 0; i < 2; ++i) monitor.step(now += 250ms);
  };
  if (!framed) {
    for (Reader reader(bytes);;) deliver(frame_from(reader));
  }
  auto ends = socket_pair();
  feed(ends[1], bytes);
  FramedSocket socket(Connection(std::move(ends[0])), 1024);
  while (auto frame = socket.receive()) deliver(std::move(*frame));
}

// Receives the given bytes, and discards what is sent.
class ReplayTransport final : public RemoteTransport {
 public:
  explicit ReplayTransport(std::string_view bytes) : bytes_(bytes) {}
  bool reaches(int /*peer*/) const override { return true; }
  bool has_stream(int /*peer*/) override { return true; }
  size_t send(int /*peer*/, Bytes head, Bytes body) override { return head.size + body.size; }
  size_t receive(int /*peer*/, void* data, size_t size) override {
    size = bytes_.copy(static_cast<char*>(data), size);
    bytes_.remove_prefix(size);
    return size;
  }

 private:
  std::string_view bytes_;
};

void fuzz_p2p(std::string_view bytes) {
  TransportSet transports({nullptr, {}, {0, 1}}, {false, false},
                          std::make_unique<ReplayTransport>(bytes));
  P2pProtocol protocol(transports, 0, 2);
  P2pRequest request(nullptr, nullptr, nullptr);
  std::vector<std::byte> small(8);
  std::vector<std::byte> large(20'000);
  request.fill({{{false, small.data(), small.size(), DataType::i8, any_source, 0},
                 {false, small.data(), small.size(), DataType::i8, 1, 1, true},
                 {true, large.data(), large.size(), DataType::i8, 1, 0}}});
  for (P2pRequest::Item& item : request.items) protocol.add(item);
  while (protocol.sweep(nullptr)) {
  }
}

}  // namespace
}  // namespace tutti::fuzz

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  using namespace tutti::fuzz;
  if (size == 0) return 0;
  const std::string_view bytes(data + 1, size - 1);
  ignore_errors(
      [&] { (data[0] & 2) != 0 ? fuzz_p2p(bytes) : fuzz_monitor(bytes, (data[0] & 1) != 0); });
  return 0;
}
