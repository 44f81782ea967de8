#include "tests/support/ranks.h"

#include <dlfcn.h>
#include <malloc.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <fstream>
#include <numeric>
#include <thread>

#include "core/error.h"
#include "core/settings.h"
#include "core/test_hooks.h"
#include "tests/support/network.h"
#include "transport/ucx/rdma_nics.h"
#include "transport/ucx/ucx_transport.h"

#ifdef TUTTI_HAVE_CUDA
#include <tutti/cuda/check.h>
#include <tutti/cuda/device.h>

#include "tests/virtual_gpus/virtual_gpus.h"
#endif

namespace tutti::test {
namespace {

constexpr auto kWatchdog = 240s;

void reporting(const std::function<void(int)>& body, int index) {
  try {
    body(index);
  } catch (const std::exception& error) {
    ADD_FAILURE() << "number " << index << " threw: " << error.what();
  }
}

std::vector<TestLayout> adapt_to_machine(std::vector<TestLayout> layouts) {
  for (TestLayout& layout : layouts) {
    if (is_emulated()) {
      layout.calls = std::min(layout.calls, 1000);
      layout.config.timeout = 60s;
    }
#ifdef TUTTI_HAVE_CUDA
    const VirtualMachine* machine = virtual_machine();
    // Kernels of several processes then wait for each other, so each call takes time slices.
    if (machine != nullptr && !is_emulated() && layout.name == "hierarchical") layout.calls = 200;
    if (machine != nullptr && !machine->has_peer_access && layout.config.route == "peer") {
      layout.config.route = "auto";
      layout.calls = std::min(layout.calls, 10'000);
    }
#endif
  }
  return layouts;
}

}  // namespace

void in_processes(int count, const std::function<void(int)>& body, const std::set<int>& victims) {
  (void)std::fflush(nullptr);
  const bool had_failure = testing::Test::HasFailure();
  std::vector<pid_t> children(count);
  for (int index = 0; index < count; ++index) {
    children[index] = checked(fork(), "fork");
    if (children[index] != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    reporting(body, index);
    (void)std::fflush(nullptr);
    _exit(testing::Test::HasFailure() && !had_failure ? 1 : 0);
  }
  const Deadline deadline = Clock::now() + kWatchdog;
  for (int index = 0; index < count; ++index) {
    int status = 0;
    while (waitpid(children[index], &status, WNOHANG) == 0) {
      if (Clock::now() > deadline && kill(children[index], SIGKILL) == 0)
        ADD_FAILURE() << "process " << index << " hung";
      std::this_thread::sleep_for(Clock::now() > deadline ? 1000ms : 2ms);
    }
    EXPECT_EQ(status, victims.contains(index) ? SIGKILL : 0) << "process " << index;
  }
}

void in_threads(int count, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads(count);
  for (int index = 0; index < count; ++index)
    threads[index] = std::jthread([&, index] { reporting(body, index); });
}

TemporaryDirectory::TemporaryDirectory() {
  std::string name = std::filesystem::temp_directory_path() / "tutti-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail_errno("make a temporary directory");
  path_ = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

const std::vector<TestLayout>& host_layouts() {
  static const std::vector<TestLayout> layouts{
      {"memory"},
      {"memory_processes", true},
      {"network_shm", true, false, {.route = "network"}, 100'000, false},
      {"network_tcp", false, false, {.transport = "tcp"}, 30'000, false},
      {"network_ucx", true, false, {.transport = "ucx"}, 2000, false},
      {"simulated_hosts",
       false,
       false,
       {.secret = "ours", .tls = true},
       2000,
       false,
       TestLayout::Hosts::simulated},
      {"namespaces", true, false, {}, 5000, false, TestLayout::Hosts::namespaces},
  };
  return layouts;
}

const std::vector<TestLayout>& device_layouts() {
  static const std::vector<TestLayout> layouts = adapt_to_machine({
      {"peer", false, true, {.route = "peer"}},
      {"peer_processes", true, true, {.route = "peer"}, 200},
      {"pinned", false, true, {.route = "pinned"}, 10'000},
      {"shared_gpu", true, true, {.route = "shared-gpu"}, 2000},
      {"staged", true, true, {.transport = "tcp", .route = "staged"}, 2000, false},
      {"hierarchical", true, true, {}, 1000, false, TestLayout::Hosts::simulated},
      {"hierarchical_peer",
       true,
       true,
       {.route = "peer"},
       100,
       false,
       TestLayout::Hosts::simulated},
  });
  return layouts;
}

TestLayout layout(const std::string& name) {
  for (const auto* layouts : {&host_layouts(), &device_layouts()}) {
    for (const TestLayout& one : *layouts) {
      if (one.name == name) return one;
    }
  }
  throw_invalid("there is no layout {}", name);
}

TestLayout ucx_layout(const std::string& back_end) {
  TestLayout ucx = layout("network_ucx");
  ucx.name = ucx.ucx_back_end = back_end;
  return ucx;
}

void run_ranks(const TestLayout& layout, int ranks, const std::function<void(Communicator&)>& body,
               const std::function<void(int)>& prelude, const std::set<int>& victims) {
  const TemporaryDirectory directory;
  Config config = layout.config;
  if (config.timeout == 0ms) config.timeout = layout.device ? 8s : 100s;
  // Two ranks have a host each, and so no route within one to force.
  if (layout.hosts == TestLayout::Hosts::simulated && ranks == 2 && config.route == "peer")
    config.route = "auto";
  if (layout.device && config.route == "peer" && !has_peer_access()) config.route = "auto";
  const auto run = [&](int rank) {
    SCOPED_TRACE(fmt::format("{}, rank {} of {}", layout.name, rank, ranks));
    Communicator comm = Communicator::connect(rank, ranks, directory.url(), config);
    body(comm);
  };
  std::optional<Network> network;
  const auto run_process = [&](int process) {
    // Ranks that are threads on one GPU need a hardware queue for each stream.
    if (!layout.processes) set_variable("CUDA_DEVICE_MAX_CONNECTIONS", "32");
    if (network) network->enter(process / 2);
    if (layout.hosts == TestLayout::Hosts::simulated)
      test_hooks.host_of = [](int rank) { return std::array{0, 1, 0, 1, 1, 2, 2, 0}[rank % 8]; };
    if (layout.hosts != TestLayout::Hosts::one) test_hooks.thresholds.stripes = 3;
    if (!layout.ucx_back_end.empty())
      use_ucx_over(layout.ucx_back_end);
    else if (layout.config.transport == "ucx")
      use_ucx_over(ranks % 2 == 0 ? "tcp" : "cma");
    if (prelude) prelude(process);
    layout.processes ? run(process) : in_threads(ranks, run);
#ifdef TUTTI_HAVE_CUDA
    if (layout.device) expect_no_stray_context();
#endif
  };
  if (layout.hosts != TestLayout::Hosts::namespaces)
    return in_processes(layout.processes ? ranks : 1, run_process, victims);
  in_child([&] {
    network.emplace((ranks + 1) / 2);
    in_processes(ranks, run_process, victims);
  });
}

std::string why_unavailable(const TestLayout& layout) {
  if (layout.device && !has_gpu()) return "there is no GPU";
  if (layout.hosts == TestLayout::Hosts::namespaces && !has_namespaces())
    return "network and mount namespaces are not allowed, or ip(8) is missing";
  if (layout.config.transport == "ucx" && !holds_in_child([] { return why_no_ucx().empty(); }))
    return "there is no UCX";
  if (layout.ucx_back_end == "verbs" && !has_usable_rdma_nic())
    return "there is no RDMA NIC: scripts/test-rdma emulates one";
  return {};
}

void use_ucx_over(const std::string& back_end) {
  set_variable("UCX_TLS", back_end == "cma" ? "posix,cma" : back_end == "verbs" ? "ib" : back_end);
  if (back_end != "cma") return;
  // Without these, UCX passes over both where it must survive the death of a peer.
  set_variable("UCX_MM_ERROR_HANDLING", "y");
  set_variable("UCX_CMA_MEMORY_INVALIDATE", "y");
}

void expect_working(Communicator comm) {
  std::vector<int> values(1001);
  std::iota(values.begin(), values.end(), comm.rank());
  comm.allreduce(values);
  for (int i = 0; i < std::ssize(values); ++i)
    ASSERT_EQ(values[i], comm.size() * i + comm.size() * (comm.size() - 1) / 2);
}

void shrink_chunks(int /*process*/) {
  Thresholds& small = test_hooks.thresholds;
  small.slot_bytes = 1024;
  small.one_shot_bytes = small.one_shot_root_bytes = 2000;
  small.pairwise_bytes = 100;
  small.pairwise_allreduce_bytes = 1500;
  small.host_zero_copy_bytes = 64;
  small.message_bytes = small.pack_bytes = 512;
  small.pipeline_bytes = 128;
  small.compressed_bytes = small.pinned_compressed_bytes = 1;
  small.compressed_message_bytes = 300;
  small.stripe_bytes = 1500;
  small.slice_bytes = 160;
  small.posted_bytes = 100;
  small.piece_bytes = 48;
  small.min_shard_bytes = 200;
  small.host_shard_bytes = 4 * kKiB;
  small.device_shard_bytes = 64 * kKiB;
  small.hierarchy_scratch_bytes = 16 * kKiB;
  small.replica_chunk_bytes = 2 * kKiB;
  small.replica_copy_bytes = 32 * kKiB;
  small.replica_shard_bytes = small.min_device_shard_bytes = 4 * kKiB;
  small.nccl_copy_bytes = 16 * kKiB;
  small.unpacked_bytes = 32;
  small.ll_bytes = 2 * kKiB;
  small.ll_two_shot_bytes = 12 * kKiB;
  small.simple_one_shot_bytes = 8 * kKiB;
  small.two_rank_zero_copy_bytes = 4 * kKiB;
  small.long_kernel_bytes = 16 * kKiB;
  small.block_step_bytes = small.pinned_step_bytes = small.pinned_ll_bytes = 2 * kKiB;
  small.pinned_polled_bytes = 256;
  small.pinned_one_shot_bytes = 8 * kKiB;
  small.bounce_bytes_per_rank = 2 * kKiB;
  small.max_bounce_bytes = small.staged_bytes = 8 * kKiB;
  small.min_staged_bytes = 2 * kKiB;
}

// The library's threads take only the signals of a crash.
void hold_up_monitors(milliseconds time) {
  static std::atomic<int> held_ms;
  static std::atomic<int> not_yet_held;
  held_ms = static_cast<int>(time.count());
  const auto hold = [](int) {
    --not_yet_held;
    poll(nullptr, 0, held_ms);
  };
  ASSERT_NE(signal(SIGFPE, hold), SIG_ERR);
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string name;
    std::ifstream(task.path() / "comm") >> name;
    if (name == "tutti-monitor" &&
        syscall(SYS_tgkill, getpid(), std::stoi(task.path().filename()), SIGFPE) == 0)
      ++not_yet_held;
  }
  while (not_yet_held > 0) std::this_thread::yield();
}

void die() {
  std::this_thread::sleep_for(200ms);
  (void)raise(SIGKILL);
}

std::jthread inject_fault(Communicator& comm, int rank, const std::function<void()>& fault) {
  comm.barrier();
  if (comm.rank() != rank) return {};
  return std::jthread([fault] {
    std::this_thread::sleep_for(100ms);
    fault();
  });
}

// The kernel gives no one else the port of a bound socket. As this one does not listen, callers are
// refused, and a listener that asks for the port gets it.
int free_port() {
  static Descriptor held;
  const Address any = Address::resolve("127.0.0.1", 0)[0];
  held = Descriptor(socket(any.family(), SOCK_STREAM | SOCK_CLOEXEC, 0));
  set_option(held, SOL_SOCKET, SO_REUSEADDR);
  if (bind(held.get(), any.get(), any.length) < 0) fail_errno("reserve a port");
  return Address::of(held).port();
}

size_t count_entries(const char* directory) {
  return std::distance(std::filesystem::directory_iterator(directory), {});
}

// The sanitizers have a heap of their own, which watches freed memory anyway.
void overwrite_freed_memory() {
  if (!kSanitized) mallopt(M_PERTURB, 0xa5);  // NOLINT(concurrency-mt-unsafe)
}

void give_way_to_other_threads() {
  const sched_param none{};
  sched_setscheduler(0, SCHED_IDLE, &none);
}

size_t heap_bytes() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

int number_from_environment(const char* name, int otherwise) {
  const auto text = variable(name);
  return text ? parse_integer(name, *text, 0, 1 << 30) : otherwise;
}

void set_variable(const char* name, const std::string& value) {
  setenv(name, value.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
}

Error expect_error(ErrorCode code, const std::vector<std::string>& words,
                   const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    const std::string message = error.what();
    EXPECT_STREQ(name(error.code()), name(code)) << message;
    for (const std::string& word : words)
      EXPECT_NE(message.find(word), std::string::npos)
          << '"' << word << "\" is not in: " << message;
    return error;
  }
  ADD_FAILURE() << "no " << name(code) << " was thrown; expected " << testing::PrintToString(words);
  return {code, "none"};
}

bool holds_in_child(const std::function<bool()>& condition) {
  const pid_t child = checked(fork(), "fork");
  if (child == 0) _exit(condition() ? 0 : 1);
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

bool is_emulated() { return dlsym(RTLD_DEFAULT, "tutti_emulator_observer") != nullptr; }

void load_stand_in(const std::string& file) {
  const auto path =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / "../lib/stand-ins" / file;
  if (dlopen(path.c_str(), RTLD_NOW) == nullptr) throw_invalid("cannot load {}", path.string());
}

bool has_gpu() {
#ifdef TUTTI_HAVE_CUDA
  static const bool found =
      has_peer_access() || holds_in_child([] { return cuda::device_count() > 0; });
  return found;
#else
  return false;
#endif
}

bool has_peer_access() {
#ifdef TUTTI_HAVE_CUDA
  static const bool found = holds_in_child([] {
    const int count = cuda::device_count();
    for (int pair = 0; pair < count * count; ++pair) {
      int possible = 1;
      if (pair / count != pair % count)
        TUTTI_CHECK(cudaDeviceCanAccessPeer(&possible, pair / count, pair % count));
      if (possible == 0) return false;
    }
    return count > 0;
  });
  return found;
#else
  return false;
#endif
}

}  // namespace tutti::test
