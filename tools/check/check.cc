#include "tools/check/check.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <numeric>

#include <tutti/cuda.h>
#include <tutti/tutti.h>

#include "core/clock.h"
#include "core/error.h"
#include "cuda/setup/device_setup.h"

namespace tutti {
namespace {

constexpr milliseconds kCheckTimeout = 30s;
constexpr int kHasThrown = 255;  // The exit status of a child that has printed why it failed.
constexpr size_t kSmallCheckBytes = 1 * kKiB;
// Another route is worth a word if it takes at most this share of the default's time.
constexpr double kClearlyFaster = 0.75;

// Runs `body` in `count` processes, and returns the largest exit status.
int in_child_processes(int count, const std::function<int(int)>& body) {
  (void)std::fflush(nullptr);
  for (int index = 0; index < count; ++index) {
    if (checked(fork(), "start a process") != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    int status = kHasThrown;
    try {
      status = body(index);
    } catch (const std::exception& error) {
      fmt::print("{}\n", error.what());
    }
    (void)std::fflush(nullptr);
    _exit(status);
  }
  int worst = 0;
  for (int status = 0; count-- > 0 && wait(&status) > 0;) {
    if (WIFSIGNALED(status)) fmt::print("A rank died of signal {}.\n", WTERMSIG(status));
    worst = std::max(worst, WIFEXITED(status) ? WEXITSTATUS(status) : kHasThrown);
  }
  return worst;
}

// One rank's buffers, and checked, timed calls on them.
class Prober {
 public:
  Prober(int device, size_t bytes)
      : device_(device), stream_(device), in_(bytes / 4, device), out_(bytes / 4, device) {}

  int device() const { return device_; }
  size_t bytes() const { return in_.bytes(); }

  // These return the seconds that a call takes, and throw if a value is wrong.
  double time_allreduce(Communicator& comm, size_t bytes) {
    const uint32_t ranks = comm.size();
    const size_t count = bytes / 4;
    return time(comm, count, ranks * (ranks + 1) / 2, [&] {
      comm.allreduce({in_.data(), count}, {out_.data(), count}, {.stream = stream_});
    });
  }
  double time_exchange(Communicator& pair) {
    const int peer = 1 - pair.rank();
    return time(pair, in_.size(), peer + 1, [&] {
      pair.exchange({{in_, peer}}, {{out_, peer}}, {.stream = stream_});
    });
  }

 private:
  // Rank r's input is r + 1 times a pattern, and the output must be `multiple` times it.
  double time(Communicator& comm, size_t count, uint32_t multiple,
              const std::function<void()>& call) {
    const uint32_t salt = ++trials_ * 7919;
    const uint32_t common = share_of_rank_0(comm, salt);
    const auto pattern = [&](size_t i) { return static_cast<uint32_t>(i) * 2654435761U + common; };
    std::vector<uint32_t> values(count);
    for (size_t i = 0; i < count; ++i) values[i] = pattern(i) * (comm.rank() + 1);
    cuda::copy_to_device(in_.data(), values.data(), count);
    const auto run = [&](int calls) {
      comm.barrier();
      const Deadline start = Clock::now();
      for (int i = 0; i < calls; ++i) call();
      stream_.synchronize();
      comm.check();
      return std::chrono::duration<double>(Clock::now() - start).count() / calls;
    };
    run(1);
    // About 50 ms of calls.
    const double seconds =
        run(share_of_rank_0(comm, std::clamp(static_cast<int>(0.05 / run(1)), 1, 200)));

    cuda::copy_to_host(values.data(), out_.data(), count);
    std::array<uint64_t, 1> wrong{};
    for (size_t i = 0; i < count; ++i) wrong[0] += values[i] != pattern(i) * multiple ? 1 : 0;
    comm.allreduce(wrong);
    if (wrong[0] > 0) fail(ErrorCode::cuda, "{} values are wrong", wrong[0]);
    return seconds;
  }

  template <class T>
  static T share_of_rank_0(Communicator& comm, T value) {
    comm.broadcast({&value, 1}, 0);
    return value;
  }

  int device_;
  cuda::Stream stream_;
  cuda::DeviceBuffer<uint32_t> in_;
  cuda::DeviceBuffer<uint32_t> out_;
  uint32_t trials_ = 0;
};

// One rank of the check. The `world` carries only host calls, so a failed trial leaves it working.
class Checker {
 public:
  Checker(Communicator world, int device, size_t bytes)
      : world_(std::move(world)), prober_(device, bytes) {}

  bool is_right() const { return is_right_; }

  // An empty name is the default route, which comes first.
  void check_route(const std::string& route, const std::string& label) {
    std::array<char, 128> invitation{};
    const Config config{.timeout = kCheckTimeout, .route = route, .interface = "lo"};
    if (world_.rank() == 0)
      Communicator::invite(config).copy(invitation.data(), invitation.size() - 1);
    world_.broadcast({invitation.data(), invitation.size(), DataType::u8}, 0);
    report(world_.rank() == 0, label, [&] {
      Communicator comm =
          Communicator::connect(world_.rank(), world_.size(), invitation.data(), config);
      const double small = prober_.time_allreduce(comm, kSmallCheckBytes);
      const double large = prober_.time_allreduce(comm, prober_.bytes());
      if (route.empty()) default_seconds_ = large;
      const double bus_bytes = 2.0 * prober_.bytes() * (comm.size() - 1) / comm.size();
      const bool is_faster = large < kClearlyFaster * default_seconds_;
      return fmt::format("{:9.1f} us {:9.2f} GB/s{}", small * 1e6, bus_bytes / large / 1e9,
                         is_faster ? "  faster than the default: set TUTTI_ROUTE=" + route : "");
    });
  }

  void check_pair(int first, int second) {
    if (world_.rank() != first && world_.rank() != second) return void(world_.barrier());
    report(world_.rank() == first, fmt::format("GPUs {} and {}", first, second), [&] {
      Communicator pair = world_.subgroup_with_timeout({first, second}, kCheckTimeout);
      pair.prepare({prober_.device()});
      return fmt::format("{:9.2f} GB/s  {}", prober_.bytes() / prober_.time_exchange(pair) / 1e9,
                         cuda::describe_link(cuda::find_link(first, second)));
    });
  }

 private:
  // Prints one line, if this rank `prints`, and waits for all ranks.
  void report(bool prints, const std::string& label, const std::function<std::string()>& trial) {
    std::string text;
    try {
      text = trial();
    } catch (const Error& error) {
      // Too little memory is an `invalid_argument` too, and says nothing of the route.
      const bool is_refusal = error.code() == ErrorCode::invalid_argument &&
                              message_of(error).starts_with("the route is ");
      is_right_ &= is_refusal;
      text = fmt::format("{}: {}", is_refusal ? "not available" : "FAILED", message_of(error));
    }
    if (prints) fmt::print("  {:<16}{}\n", label, text);
    (void)std::fflush(stdout);
    world_.barrier();
  }

  Communicator world_;
  Prober prober_;
  double default_seconds_ = 0;  // Of a large call.
  bool is_right_ = true;
};

// Runs a Checker on each of `devices`.
bool run_checkers(const std::vector<int>& devices, size_t bytes,
                  const std::function<void(Checker&, int rank)>& body) {
  std::string directory = std::filesystem::temp_directory_path() / "tutti-check-XXXXXX";
  if (mkdtemp(directory.data()) == nullptr) fail_errno("make a temporary directory");
  const int ranks = static_cast<int>(devices.size());
  const int status = in_child_processes(ranks, [&](int rank) {
    const Config config{.timeout = 2 * kCheckTimeout, .interface = "lo"};
    Checker checker(Communicator::connect(rank, ranks, "file://" + directory, config),
                    devices[rank], bytes);
    body(checker, rank);
    return checker.is_right() ? 0 : 1;
  });
  std::filesystem::remove_all(directory);
  return status == 0;
}

bool is_exclusive(int device) {
  return in_child_processes(1, [&](int) {
           int mode = cudaComputeModeDefault;
           TUTTI_CHECK(cudaDeviceGetAttribute(&mode, cudaDevAttrComputeMode, device));
           return mode;
         }) == cudaComputeModeExclusiveProcess;
}

}  // namespace

bool check_gpus(size_t bytes) {
  const int gpus = in_child_processes(1, [](int) { return cuda::device_count(); });
  if (gpus == kHasThrown) return false;
  if (gpus == 0) fail(ErrorCode::unsupported, "there is no GPU to check");
  std::vector<int> devices(gpus);
  std::iota(devices.begin(), devices.end(), 0);
  fmt::print("Allreduce: the time for 1 KiB, and the bus bandwidth for {} KiB.\n", bytes / kKiB);

  fmt::print("Two processes on GPU 0:\n");
  bool is_right = true;
  if (is_exclusive(0)) {
    fmt::print("  not available: its compute mode allows one process\n");
  } else {
    is_right = run_checkers({0, 0}, bytes, [](Checker& checker, int) {
      for (const char* route : {"shared-gpu", "peer", "pinned", "staged"})
        checker.check_route(route, route);
    });
  }
  if (gpus > 1) {
    fmt::print("A process on each of {} GPUs:\n", gpus);
    is_right &= run_checkers(devices, bytes, [&](Checker& checker, int rank) {
      checker.check_route("", "default");
      for (const char* route : {"peer", "pinned", "nccl", "staged"})
        checker.check_route(route, route);
      if (rank == 0)
        fmt::print("Messages in both directions at once, and the bandwidth of each:\n");
      for (int first = 0; first < gpus; ++first) {
        for (int second = first + 1; second < gpus; ++second) checker.check_pair(first, second);
      }
    });
  }
  fmt::print("{}\n", is_right ? "Verdict: every result is right." : "Verdict: FAILED; see above.");
  return is_right;
}

}  // namespace tutti
