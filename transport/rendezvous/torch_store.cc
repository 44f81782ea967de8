#include "transport/rendezvous/torch_store.h"

#include "core/wire.h"
#include "transport/rendezvous/host_lookup.h"

namespace tutti {
namespace {

// TCPStore's wire protocol: a request is one of these bytes, and then its arguments.
enum class Command : uint8_t { validate = 0, set = 1, get = 3, check = 5 };
constexpr uint32_t kMagic = 0x3c85f7ce;
constexpr char kKeysExist = 0;

std::string with_length(const std::string& bytes) { return encode(uint64_t{bytes.size()}) + bytes; }

}  // namespace

// The extra time lets a rendezvous that has timed out still query which ranks are absent.
TorchStore::TorchStore(Descriptor socket, const Countdown& deadline)
    : agent_(std::move(socket), "torchrun's store"), deadline_(deadline.left() + 5s) {
  agent_.write(encode(Command::validate, kMagic), deadline_);
}

std::shared_ptr<Store> TorchStore::connect(const BootstrapArgs& bootstrap, const std::string& host,
                                           int port) {
  HostLookup lookup(host, port);
  for (const Address& address : lookup.await(bootstrap)) {
    if (Descriptor socket =
            connect_to(address, Clock::now() + std::min(bootstrap.deadline.left(), 10'000ms)))
      return std::make_shared<TorchStore>(std::move(socket), bootstrap.deadline);
  }
  fail_errno(
      fmt::format("reach torchrun's store at MASTER_ADDR {}, port {}", in_quotes(host), port));
}

void TorchStore::set(const std::string& key, const std::string& value) {
  agent_.write(encode(Command::set) + with_length(key) + with_length(value), deadline_);
  // A set has no reply. A round trip after it proves that it has arrived, in case this process
  // exits next.
  get("tutti-none");
}

std::optional<std::string> TorchStore::get(const std::string& key) {
  // Check first: the server treats a get of a missing key as an error.
  agent_.write(encode(Command::check, uint64_t{1}) + with_length(key), deadline_);
  if (agent_.read(1, deadline_)[0] != kKeysExist) return std::nullopt;
  agent_.write(encode(Command::get) + with_length(key), deadline_);
  const auto length = decode<uint64_t>(agent_.read(sizeof(uint64_t), deadline_));
  if (length > kMaxGatheredBytes) agent_.reject("a value that is too long");
  return agent_.read(length, deadline_);
}

}  // namespace tutti
