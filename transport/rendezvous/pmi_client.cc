#include "transport/rendezvous/pmi_client.h"

#include <fcntl.h>

#include <charconv>
#include <mutex>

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

// The launcher gives a process one socket, so all rendezvous share one client. Each holds the
// client's lock for its lifetime.
class PmiRendezvous final : public Rendezvous {
 public:
  PmiRendezvous(const BootstrapArgs& bootstrap, int socket)
      : bootstrap_(bootstrap), lock_(shared().mutex) {
    if (shared().client) return;
    Descriptor copy(checked(fcntl(socket, F_DUPFD_CLOEXEC, 0),
                            "use the launcher's PMI_FD (set TUTTI_RENDEZVOUS to meet elsewhere)"));
    shared().client.emplace(std::move(copy), bootstrap.deadline);
  }

  std::vector<std::string> exchange(const std::string& payload) override {
    PmiClient& client = *shared().client;
    const auto key = [round = ++shared().rounds](int rank) {
      return fmt::format("tutti-{}-{}", round, rank);
    };
    client.put(key(bootstrap_.rank), payload, bootstrap_.deadline);
    client.barrier(bootstrap_.deadline);
    std::vector<std::string> payloads(bootstrap_.size);
    for (int rank = 0; rank < bootstrap_.size; ++rank)
      payloads[rank] = client.get(key(rank), bootstrap_.deadline);
    return payloads;
  }

 private:
  struct Shared {
    ~Shared() {
      // A forked child must not end its parent's session.
      if (client && process == getpid()) client->finalize();
    }
    std::mutex mutex;
    std::optional<PmiClient> client;
    int rounds = 0;
    pid_t process = getpid();
  };
  static Shared& shared() {
    static Shared instance;
    return instance;
  }

  BootstrapArgs bootstrap_;
  std::lock_guard<std::mutex> lock_;
};

}  // namespace

PmiClient::PmiClient(Descriptor socket, const Countdown& deadline)
    : launcher_(std::move(socket), "the launcher's PMI server") {
  request("init pmi_version=1 pmi_subversion=1", "rc", deadline);
  kvs_name_ = request("get_my_kvsname", "kvsname", deadline);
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
  const std::basic_string_view bytes(reinterpret_cast<const unsigned char*>(value.data()),
                                     value.size());
  for (size_t at = 0; at == 0 || at < bytes.size(); at += kPmiChunkBytes) {
    request(fmt::format("put kvsname={} key={}-{} value={}{:02x}", kvs_name_, key, at,
                        at + kPmiChunkBytes < bytes.size() ? '+' : '.',
                        fmt::join(bytes.substr(at, kPmiChunkBytes), "")),
            "rc", deadline);
  }
}

std::string PmiClient::get(const std::string& key, const Countdown& deadline) {
  std::string value;
  for (size_t at = 0; at <= kMaxPayload; at += kPmiChunkBytes) {
    const std::string chunk =
        request(fmt::format("get kvsname={} key={}-{}", kvs_name_, key, at), "value", deadline);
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

std::unique_ptr<Rendezvous> pmi_rendezvous(const BootstrapArgs& bootstrap, int socket) {
  return std::make_unique<PmiRendezvous>(bootstrap, socket);
}

}  // namespace tutti
