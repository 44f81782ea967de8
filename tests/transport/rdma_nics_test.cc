// Which RDMA NICs count as usable, on a made-up /sys and /dev.

#include "transport/ucx/rdma_nics.h"

#include <fstream>

#include "core/error.h"
#include "tests/support/network.h"
#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

struct MadeUpNic {
  std::string device;
  std::string interface;
  int gigabits = 400;
  std::string link_layer = "InfiniBand";
  std::string state = "4: ACTIVE";
  std::string driver = "mlx5_core";
  bool has_node = true;
};

// NIC n is at the bus ID 0000:0n:00.0.
void make_up(const std::filesystem::path& root, const std::vector<MadeUpNic>& nics) {
  namespace fs = std::filesystem;
  const auto write = [](const fs::path& file, const std::string& line) {
    fs::create_directories(file.parent_path());
    std::ofstream(file) << line << '\n';
  };
  for (int index = 0; const MadeUpNic& nic : nics) {
    const fs::path device = root / "sys/class/infiniband" / nic.device;
    const fs::path pci = root / fmt::format("sys/devices/0000:{:02}:00.0", index);
    const std::string uverbs = fmt::format("uverbs{}", index++);
    write(device / "ports/1/state", nic.state);
    write(device / "ports/1/rate", fmt::format("{} Gb/sec (4X NDR)", nic.gigabits));
    write(device / "ports/1/link_layer", nic.link_layer);
    fs::create_directories(pci);
    fs::create_symlink(pci, device / "device");
    fs::create_symlink("../bus/pci", pci / "subsystem");
    fs::create_symlink("../bus/pci/drivers/" + nic.driver, pci / "driver");
    if (nic.link_layer == "InfiniBand")
      write(pci / "net" / nic.interface / "dev_port", "0");
    else
      write(device / "ports/1/gid_attrs/ndevs/3", nic.interface);
    write(root / "sys/class/infiniband_verbs" / uverbs / "ibdev", nic.device);
    if (nic.has_node) write(root / "dev/infiniband" / uverbs, "");
  }
}

std::vector<RdmaNic> choose_among(const std::vector<MadeUpNic>& nics,
                                  const std::vector<std::string>& named = {}) {
  const TemporaryDirectory root;
  make_up(root.path(), nics);
  return choose_rdma_nics(list_rdma_nics(root.path()), named);
}

std::string names_and_bus_ids(const std::vector<RdmaNic>& nics) {
  std::string text;
  for (const RdmaNic& nic : nics) text += fmt::format("{} {}; ", nic.name, nic.bus_id);
  return text;
}

TEST(RdmaNics, TheFastestUsableOnesOrThoseOfTheNamedInterfacesAreChosen) {
  const std::vector<MadeUpNic> nics{{"mlx5_0", "ib0"},
                                    {"mlx5_1", "ib1", 800, "InfiniBand", "1: DOWN"},
                                    {"mlx5_2", "eth2.100", 400, "Ethernet"},
                                    {"mlx5_3", "ib3", 100},
                                    {"mlx5_4", "ib4"}};
  EXPECT_EQ(names_and_bus_ids(choose_among(nics)),
            "mlx5_0:1 0000:00:00.0; mlx5_4:1 0000:04:00.0; ");
  EXPECT_EQ(names_and_bus_ids(choose_among(nics, {"ib3", "eth2.100"})),
            "mlx5_3:1 0000:03:00.0; mlx5_2:1 0000:02:00.0; ");
  expect_error(ErrorCode::unsupported, {"TUTTI_INTERFACE"}, [&] { choose_among(nics, {"eno1"}); });
  expect_error(ErrorCode::unsupported, {"mlx5_1:1", "DOWN"}, [&] { choose_among(nics, {"ib1"}); });
}

TEST(RdmaNics, OneWhoseNodeDoesNotOpenIsRefused) {
  expect_error(ErrorCode::unsupported, {"mlx5_0:1", "dev/infiniband/uverbs0: No such file"},
               [] { choose_among({{.device = "mlx5_0", .interface = "ib0", .has_node = false}}); });
}

TEST(RdmaNics, EfaHasNoEvents) {
  EXPECT_TRUE(choose_among({{"mlx5_0", "ib0"}})[0].has_events);
  EXPECT_FALSE(
      choose_among({{"rdmap16s27", "", 100, "Unknown", "4: ACTIVE", "efa"}})[0].has_events);
}

// The second NIC looks sound, but UCX finds nothing behind it.
TEST(RdmaNics, AJobWithUnusableOnesTakesTcpAndWarnsOnce) {
  TestLayout hosts = layout("namespaces");
  SKIP_WITHOUT(hosts);
  for (const std::string state : {"1: DOWN", "4: ACTIVE"}) {
    const TemporaryDirectory root;
    make_up(root.path(), {{"made_up", "eth0", 400, "Ethernet", state}});
    hosts.config.log = "info";
    const auto mount_nic = [&](int /*rank*/) {
      shell(
          fmt::format("mount --bind {0}/sys/class /sys/class; touch {0}/dev/null; "
                      "mount --bind /dev/null {0}/dev/null; mount --rbind {0}/dev /dev",
                      root.path().string()));
      set_variable("UCX_LOG_LEVEL", "fatal");  // It misses the rest of /sys and /dev.
      testing::internal::CaptureStderr();
    };
    const auto check_log = [&](Communicator& comm) {
      const std::string log = testing::internal::GetCapturedStderr();
      const auto has = [&](const char* words) { return log.find(words) != std::string::npos; };
      EXPECT_EQ(has("RDMA NICs go unused"), comm.rank() == 0) << log;
      EXPECT_EQ(has("over TCP") && has(state == "1: DOWN" ? "is DOWN" : "UCX"), comm.rank() == 0)
          << log;
      expect_working(std::move(comm));
    };
    run_ranks(hosts, 3, check_log, mount_nic);
  }
}

}  // namespace
}  // namespace tutti::test
