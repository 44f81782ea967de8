// The choice of a device route, on made-up machines.

#include "cuda/setup/route_choice.h"

#include <numeric>

#include "tests/support/ranks.h"
#include "tests/support/server.h"

namespace tutti::test {
namespace {

using cuda::GpuPeerInfo;
using enum RouteKind;

using cuda::GpuLink;

// A process on each of `gpus` of the server, on each host. NVLink joins them. With `by_socket` it
// does not, and there is no peer access between the sockets.
std::vector<GpuPeerInfo> place(int hosts, const std::vector<int>& gpus, bool by_socket = false) {
  static const Topology server = eight_gpu_server();
  const std::vector<std::string> ids = server.gpus();
  const auto link_between = [&](int gpu, int other) {
    if (gpu == other) return GpuLink::same_gpu;
    if (!by_socket) return GpuLink::nvlink;
    if (server.distance(ids[gpu], ids[other]) >= Topology::kBetweenSockets) return GpuLink::none;
    return cuda::find_pcie_link(server, ids[gpu], ids[other]);
  };
  std::vector<GpuPeerInfo> peers;
  for (int host = 0; host < hosts; ++host) {
    for (const int gpu : gpus) {
      GpuLink link = GpuLink::same_gpu;
      for (const int other : gpus) link = std::max(link, link_between(gpu, other));
      peers.push_back({host,
                       peers.size(),
                       {static_cast<char>(host), static_cast<char>(gpu)},
                       link,
                       true,
                       true});
    }
  }
  return peers;
}

template <class Change>
std::vector<GpuPeerInfo> with(std::vector<GpuPeerInfo> peers, Change change) {
  std::for_each(peers.begin(), peers.end(), change);
  return peers;
}

RouteKind route(const std::vector<GpuPeerInfo>& peers, const Config& config = {}) {
  return cuda::choose_route(peers, read_settings(config)).route;
}

const std::vector kAll{0, 1, 2, 3, 4, 5, 6, 7};

TEST(RouteChoice, OneServer) {
  const auto describe = [](const std::vector<GpuPeerInfo>& peers, const Config& config = {}) {
    const cuda::RouteChoice choice = cuda::choose_route(peers, read_settings(config));
    return fmt::format("{}: {}{}", name(choice.route), choice.reason,
                       choice.advice.empty() ? "" : "!");
  };
  const auto first = [](int count) {
    std::vector<int> gpus(count);
    std::iota(gpus.begin(), gpus.end(), 0);
    return place(1, gpus);
  };
  const auto without_nccl = [](GpuPeerInfo& info) { info.has_nccl = info.process != 1; };
  const std::string no_access = "some of the GPUs have no peer access to each other";
  EXPECT_EQ(describe(first(16)), "peer: NVLink joins the GPUs");
  EXPECT_EQ(describe(first(17)), "nccl: the kernels take at most 16 ranks");
  EXPECT_EQ(describe(with(first(17), without_nccl)), "staged: the kernels take at most 16 ranks!");
  EXPECT_EQ(describe(place(1, {4, 5}, true)), "peer: the GPUs are under one PCIe switch");
  EXPECT_EQ(describe(place(1, {5, 6}, true)), "peer: the GPUs reach each other through a CPU");
  EXPECT_EQ(describe(place(1, kAll, true)), "pinned: " + no_access);
  EXPECT_EQ(describe(place(1, kAll, true), {.reproducible = true}), "pinned: " + no_access);
  const auto unpinned =
      with(place(1, kAll, true), [](GpuPeerInfo& info) { info.has_pinned = false; });
  EXPECT_EQ(describe(unpinned), "nccl: " + no_access);
  EXPECT_EQ(describe(unpinned, {.reproducible = true}), "staged: " + no_access);
  EXPECT_EQ(describe(with(unpinned, without_nccl)), "staged: " + no_access + "!");
}

TEST(RouteChoice, TwoServers) {
  EXPECT_EQ(route(place(2, kAll)), nccl);
  EXPECT_EQ(route(place(2, kAll, true)), nccl);
  EXPECT_EQ(route(place(2, kAll), {.reproducible = true}), staged);
  EXPECT_EQ(route(place(2, kAll), {.transport = "tcp"}), staged);
  EXPECT_EQ(route(with(place(2, kAll), [](GpuPeerInfo& info) { info.has_rdma = info.host == 0; })),
            staged);
  EXPECT_EQ(route(with(place(2, kAll), [](GpuPeerInfo& info) { info.has_nccl = false; })), staged);
  EXPECT_EQ(route(place(2, {0, 0})), staged);
}

TEST(RouteChoice, ALinkThatOnlyNcclCanUseIsMentioned) {
  const auto advice = [](const std::vector<GpuPeerInfo>& peers, const Config& config = {}) {
    return cuda::choose_route(peers, read_settings(config)).advice;
  };
  const auto bridged = [](GpuPeerInfo& info) { info.has_nvlink = true; };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "only some pairs",
                      advice(with(place(1, kAll, true), bridged)));
  EXPECT_EQ(advice(with(place(1, kAll, true), bridged), {.reproducible = true}), "");
  EXPECT_EQ(advice(with(place(1, kAll), bridged)), "");
  EXPECT_EQ(advice(place(1, kAll, true)), "");

  const auto ethernet = with(place(2, kAll), [](GpuPeerInfo& info) { info.has_rdma = false; });
  const auto plugged = [](GpuPeerInfo& info) { info.has_nccl_plugin = true; };
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "plug-in", advice(with(ethernet, plugged)));
  EXPECT_EQ(advice(ethernet), "");
}

TEST(RouteChoice, GpusCombineWithinEachHostWhereTheyCan) {
  const auto routes = [](const std::vector<GpuPeerInfo>& peers, Config config = {}) {
    config.reproducible = true;
    return cuda::route_of(cuda::choose_route(peers, read_settings(config)));
  };
  EXPECT_EQ(routes(place(2, kAll)), "peer and staged");
  EXPECT_EQ(routes(place(2, {0, 0})), "shared-gpu and staged");
  EXPECT_EQ(routes(place(2, {0})), "staged");
  EXPECT_EQ(routes(place(2, kAll, true)), "pinned and staged");
  EXPECT_EQ(routes(place(2, {4, 5}, true)), "peer and staged");
  EXPECT_EQ(routes(place(2, {5, 6}, true)), "pinned and staged");  // Through a CPU.
  EXPECT_EQ(routes(place(2, {5, 6}, true), {.route = "peer"}), "peer and staged");
  EXPECT_EQ(routes(place(2, kAll), {.max_scratch_bytes = 2 * kMiB}), "staged");
  expect_error(ErrorCode::invalid_argument, {"peer", "peer access"},
               [&] { routes(place(2, kAll, true), {.route = "peer"}); });
}

TEST(RouteChoice, RanksThatShareGpus) {
  const auto as_threads = [](GpuPeerInfo& info) { info.process = 0; };
  EXPECT_EQ(route(place(1, {3, 3, 3})), shared_gpu);
  EXPECT_EQ(route(with(place(1, {3, 3, 3}), as_threads)), peer);
  EXPECT_EQ(route(with(place(1, {3, 3, 3}), [](GpuPeerInfo& info) { info.process /= 2; })), staged);
  EXPECT_EQ(route(place(1, {0, 0, 1, 1})), staged);
  EXPECT_EQ(route(with(place(1, {0, 0, 1, 1}), as_threads)), peer);
  EXPECT_EQ(route(with(place(1, std::vector(16, 0)), as_threads)), staged);
}

TEST(RouteChoice, AForcedRouteIsTakenOrRefusedWithTheReason) {
  EXPECT_EQ(route(place(1, {0, 0}), {.route = "peer"}), peer);
  expect_error(ErrorCode::invalid_argument, {"peer", "several hosts"},
               [] { route(place(2, {0}), {.route = "peer"}); });
  // The same ranks as a subgroup, or as survivors.
  EXPECT_EQ(cuda::choose_route(place(2, {0}), read_settings({.route = "peer"}), false).route,
            staged);
  expect_error(ErrorCode::invalid_argument, {"shared-gpu", "several GPUs"}, [] {
    route(place(1, {0, 1}), {.route = "shared-gpu"});
  });
}

TEST(RouteChoice, LargeReduceScattersBetweenAFewHostsReduceOnTheGpu) {
  const auto on_gpu = [](const std::vector<GpuPeerInfo>& peers, size_t part_bytes,
                         const Config& config = {}, Role to = Role::owner) {
    const Plan plan{{.to = to, .ranks = static_cast<int>(peers.size()), .bytes = part_bytes}};
    return cuda::reduces_on_gpu(plan, peers.back().host + 1, cuda::processes_share_a_gpu(peers),
                                read_settings(config));
  };
  const auto four = place(4, {0});
  const auto on_one_gpu = with(four, [](GpuPeerInfo& info) { info.gpu = {}; });
  EXPECT_TRUE(on_gpu(four, 4 * kMiB));
  EXPECT_FALSE(on_gpu(four, 4 * kMiB - 4));
  EXPECT_FALSE(on_gpu(four, 64 * kMiB, {}, Role::all));
  EXPECT_FALSE(on_gpu(four, 64 * kMiB, {.algorithm = "ring"}));
  EXPECT_FALSE(on_gpu(on_one_gpu, 64 * kMiB));
  EXPECT_TRUE(on_gpu(on_one_gpu, 4, {.algorithm = "direct"}));
  EXPECT_FALSE(on_gpu(place(2, {0}), 64 * kMiB));
  EXPECT_FALSE(on_gpu(place(9, {0}), 64 * kMiB, {.algorithm = "direct"}));
  EXPECT_FALSE(on_gpu(place(3, {0, 1}), 64 * kMiB, {.algorithm = "direct"}));
}

TEST(RouteChoice, MessagesTakeKernelsOnlyWhereThoseRunAtTheSameTime) {
  const auto by_kernel = [](const std::vector<GpuPeerInfo>& pair, const Settings& settings = {},
                            size_t ranks = 8) {
    return cuda::sends_by_kernel(pair[0], pair[1], ranks, settings);
  };
  const auto threads = with(place(1, {0, 0}), [](GpuPeerInfo& info) { info.process = 0; });
  Settings forced;
  EXPECT_TRUE(by_kernel(place(1, {0, 1})));
  EXPECT_TRUE(by_kernel(threads));
  EXPECT_FALSE(by_kernel(with(threads, [](GpuPeerInfo& info) { info.launches_block = true; })));
  EXPECT_FALSE(by_kernel(place(1, {0, 0})));
  EXPECT_FALSE(by_kernel(place(1, {0, 1}), {}, 17));
  forced.route = peer;
  EXPECT_TRUE(by_kernel(place(1, {0, 0}), forced));
  forced.route = staged;
  EXPECT_FALSE(by_kernel(place(1, {0, 1}), forced));
}

}  // namespace
}  // namespace tutti::test
