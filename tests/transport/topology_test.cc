// PCI distances and the choice of a GPU for each NIC, on a made-up server with eight GPUs.

#include <gtest/gtest.h>

#include "tests/support/server.h"

namespace tutti::test {
namespace {

class Server : public testing::Test {
 protected:
  std::vector<int> nic_gpus(const std::vector<std::string>& interfaces,
                            const std::vector<std::string>& gpus, int local_rank) const {
    std::vector<std::string> nics(interfaces.size());
    std::transform(interfaces.begin(), interfaces.end(), nics.begin(),
                   [&](const std::string& name) { return topology_.bus_id_of(name); });
    return choose_nic_gpus(topology_, nics, gpus, local_rank);
  }

  const Topology topology_ = eight_gpu_server();
  const std::vector<std::string> gpus_ = topology_.gpus();
};

TEST_F(Server, DistanceGrowsFromSwitchToSocketToMachine) {
  ASSERT_EQ(gpus_.size(), 8);
  EXPECT_EQ(topology_.nics().size(), 8);
  const auto from_first_nic = [&](int gpu) {
    return topology_.distance(topology_.bus_id_of("eth0"), gpus_[gpu]);
  };
  EXPECT_EQ(from_first_nic(0), from_first_nic(1));
  EXPECT_LT(from_first_nic(1), from_first_nic(2));
  EXPECT_LT(from_first_nic(2), Topology::kBetweenSockets);
  EXPECT_GT(from_first_nic(4), Topology::kBetweenSockets);
  EXPECT_EQ(closest_gpus(topology_, topology_.bus_id_of("mlx5_2"), gpus_), (std::vector{4, 5}));
}

TEST_F(Server, EachNicSendsFromItsNearestGpu) {
  EXPECT_EQ(nic_gpus({"eth3"}, gpus_, 0), std::vector{6});
  EXPECT_EQ(nic_gpus({"eth0", "eth1", "eth2", "eth3"}, gpus_, 0), (std::vector{0, 2, 4, 6}));
  // A rank with no GPU on the NIC's switch takes one on its socket.
  EXPECT_EQ(nic_gpus({"eth0"}, {gpus_[7], gpus_[3], gpus_[4]}, 0), std::vector{1});
}

TEST_F(Server, TiesSpreadByLocalRankAndByNic) {
  EXPECT_EQ(nic_gpus({"eth1"}, gpus_, 1), std::vector{3});
  EXPECT_EQ(nic_gpus({"eth1"}, gpus_, 2), std::vector{2});
  EXPECT_EQ(nic_gpus({"eth0", "eth1"}, {gpus_[4], gpus_[6]}, 0), (std::vector{0, 1}));
}

TEST_F(Server, AnInterfaceWithNoDeviceIsNoError) {
  for (int rank = 0; rank < 9; ++rank)
    EXPECT_EQ(nic_gpus({"lo"}, gpus_, rank), std::vector{rank % 8});
}

TEST_F(Server, KnowsWhichGpusShareASwitchOrNvlink) {
  const Topology server = eight_gpu_server(true);
  const std::vector<std::string> gpus = server.gpus();
  for (int a = 0; a < 8; ++a) {
    for (int b = a + 1; b < 8; ++b) {
      EXPECT_EQ(server.share_a_switch(gpus[a], gpus[b]), a / 2 == b / 2) << a << b;
      EXPECT_EQ(server.are_joined_by_nvlink(gpus[a], gpus[b]), a + b == 7) << a << b;
    }
  }
  EXPECT_FALSE(server.share_a_switch(gpus[0], "0000:ff:00.0"));
  EXPECT_FALSE(eight_gpu_server().are_joined_by_nvlink(gpus[0], gpus[7]));
}

}  // namespace
}  // namespace tutti::test
