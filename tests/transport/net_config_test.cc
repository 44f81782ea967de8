// The choice of UCX or TCP, of the number of stripes, and of interfaces.

#include "transport/net_config.h"

#include "tests/support/ranks.h"
#include "transport/sockets/interfaces.h"

namespace tutti::test {
namespace {

using testing::IsSubstring;

NetConfig choose(std::vector<NetCapabilities> ranks, const Config& config = {}) {
  return choose_net_config(read_settings(config), ranks);
}

TEST(NetConfig, PrefersUcxWithRdmaNicsAndWarnsWhenTheyGoUnused) {
  EXPECT_TRUE(choose({{true}, {true}}).ucx);
  EXPECT_FALSE(choose({{false}, {false}}).ucx);
  EXPECT_EQ(choose({{false}, {false}}).warning, "");
  EXPECT_EQ(choose({{true}, {true}}, {.transport = "tcp"}).warning, "");
  EXPECT_PRED_FORMAT2(IsSubstring, "none at rank 1", choose({{true}, {false}}).warning);
  EXPECT_PRED_FORMAT2(IsSubstring, "rank 1: no library",
                      choose({{true}, {true, 1, 1, "no library"}}).warning);
  EXPECT_PRED_FORMAT2(IsSubstring, "TUTTI_TLS",
                      choose({{true}, {true}}, {.secret = "s", .tls = true}).warning);
  expect_error(ErrorCode::unsupported, {"rank 1: no library"}, [] {
    choose({{false}, {false, 1, 1, "no library"}}, {.transport = "ucx"});
  });
}

TEST(NetConfig, GivesEachRailAStripeAndATrial) {
  const NetCapabilities four{.has_rdma = true, .rails = 4, .ucx_is_rdma = true};
  const NetCapabilities two{.has_rdma = true, .rails = 2, .ucx_is_rdma = true, .ucx_copies = true};
  EXPECT_EQ(choose({four, four}).stripes, 4);
  EXPECT_EQ(choose({four, four}).warning, "");
  EXPECT_EQ(choose({four, two}).stripes, 2);
  EXPECT_EQ(choose({four, two}).trial_rails, 4);
  EXPECT_PRED_FORMAT2(IsSubstring, "limited at rank 1", choose({four, two}).warning);
  EXPECT_EQ(choose({{false}, {false}}, {.transport = "ucx"}).trial_rails, 0);
}

TEST(NetConfig, HasAsManyStripesAsEveryRankCanUse) {
  EXPECT_EQ(choose({{false, 16}, {false, 16}}).stripes, 4);
  EXPECT_EQ(choose({{false, 16}, {false, 2}}).stripes, 2);
  EXPECT_EQ(choose({{false, 1, 2}, {false, 0, 2}}).stripes, 2);
  EXPECT_EQ(choose({{false, 0}, {false, 8}}).stripes, 1);
}

TEST(NetConfig, LeavesACoreToTheCallerOfADeviceCall) {
  EXPECT_EQ(choose({{false, 16}, {false, 5}}).device_stripes, 4);
  EXPECT_EQ(choose({{false, 16}, {false, 4}}).device_stripes, 3);
  EXPECT_EQ(choose({{false, 1}, {false, 8}}).device_stripes, 1);
  EXPECT_EQ(choose({{false, 2, 2}, {false, 2, 2}}).device_stripes, 2);
}

TEST(Interfaces, OnlyEquallyFastNicsShareTheTraffic) {
  const auto nic = [](const char* name, const char* address, int megabits) {
    return Interface{name, Address::resolve(address, 0), megabits};
  };
  const Interfaces chosen = choose_interfaces(
      {nic("lo", "127.0.0.1", 0), nic("docker0", "172.17.0.1", -1), nic("eno1", "10.0.0.1", 1000),
       nic("ib0", "10.1.0.1", 100'000), nic("ib1", "10.2.0.1", 100'000)},
      {});
  std::string order;
  for (const Interface& interface : chosen.all) order += interface.name + " ";
  EXPECT_EQ(order, "ib0 ib1 eno1 docker0 ");
  EXPECT_EQ(chosen.nics, 2);
}

}  // namespace
}  // namespace tutti::test
