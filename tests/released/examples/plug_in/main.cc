// A Store and a Transport of your own. Here the processes meet in a directory, and talk through
// named pipes in it: plug_in DIRECTORY RANK SIZE

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <system_error>

#include <tutti/transport.h>
#include <tutti/tutti.h>

namespace {

using Path = std::filesystem::path;

class DirectoryStore final : public tutti::Store {
 public:
  explicit DirectoryStore(Path directory) : directory_(std::move(directory)) {}

  void set(const std::string& key, const std::string& value) override {
    // Renaming keeps a reader from seeing half a value.
    std::ofstream(directory_ / (key + ".new"), std::ios::binary) << value;
    std::filesystem::rename(directory_ / (key + ".new"), directory_ / key);
  }
  std::optional<std::string> get(const std::string& key) override {
    std::ifstream file(directory_ / key, std::ios::binary);
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

 private:
  Path directory_;
};

// A pipe for each direction of each pair. It never reports a broken stream: tutti notices a dead
// rank by itself.
class PipeTransport final : public tutti::Transport {
 public:
  explicit PipeTransport(Path directory) : directory_(std::move(directory)) {}
  ~PipeTransport() override {
    for (const auto& [ends, descriptor] : pipes_) close(descriptor);
  }

  // A communicator makes several transports, so each needs a name of its own.
  std::string address() override { return std::to_string(std::random_device()()); }
  void connect(int rank, const std::vector<std::string>& addresses) override {
    rank_ = rank;
    addresses_ = addresses;
  }
  bool reaches(int /*peer*/) const override { return true; }

  std::size_t send(int peer, Bytes head, Bytes body) override {
    const iovec parts[]{{const_cast<void*>(head.data), head.size},
                        {const_cast<void*>(body.data), body.size}};
    return moved(writev(pipe_between(rank_, peer), parts, 2));
  }
  std::size_t receive(int peer, void* data, std::size_t size) override {
    return moved(read(pipe_between(peer, rank_), data, size));
  }
  Wakeup arm(int peer, bool sending) override {
    return sending ? Wakeup{pipe_between(rank_, peer), POLLOUT}
                   : Wakeup{pipe_between(peer, rank_), POLLIN};
  }

 private:
  static std::size_t moved(ssize_t result) {
    if (result < 0 && errno != EAGAIN) throw std::system_error(errno, std::generic_category());
    return result < 0 ? 0 : result;
  }

  int pipe_between(int from, int to) {
    const auto [entry, is_new] = pipes_.try_emplace({from, to});
    if (is_new) {
      const Path path = directory_ / (addresses_[from] + "-" + addresses_[to]);
      mkfifo(path.c_str(), 0600);  // Unless the other end has.
      entry->second = open(path.c_str(), O_RDWR | O_NONBLOCK | O_CLOEXEC);
    }
    return entry->second;
  }

  Path directory_;
  int rank_ = 0;
  std::vector<std::string> addresses_;
  std::map<std::pair<int, int>, int> pipes_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return std::fputs("usage: plug_in DIRECTORY RANK SIZE\n", stderr), 2;
  const Path directory = argv[1];
  DirectoryStore store(directory);
  auto comm = tutti::Communicator::connect(
      std::stoi(argv[2]), std::stoi(argv[3]), store,
      {.make_transport = [&] { return std::make_unique<PipeTransport>(directory); }});

  std::vector<int> values(100'000, comm.rank() + 1);
  comm.allreduce(values);
  std::printf("rank %d: the sum is %d\n", comm.rank(), values.back());
  // A pipe forgets what it holds once nobody has it open, so wait until all have read theirs.
  tutti::Communicator::connect(comm.rank(), comm.size(), store).barrier();
}
