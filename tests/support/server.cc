#include "tests/support/server.h"

#include <fstream>

#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

std::string sets(int mask) {
  return fmt::format(
      R"(cpuset="{0:#x}" complete_cpuset="{0:#x}" nodeset="{0:#x}" complete_nodeset="{0:#x}")",
      mask);
}

std::string pci_switch(int index, int gpus) {
  const int bus = 0x10 + 0x20 * index;
  std::string xml = fmt::format(
      R"(<object type="Bridge" bridge_type="1-1" depth="1" bridge_pci="0000:[{0:02x}-{0:02x}]" pci_busid="0000:{1:02x}:{2:02x}.0" pci_type="0604 [1000:c010] [0000:0000] 00">)",
      bus, index / 2 * 0x40, index);
  for (int gpu = index * gpus / 4; gpu < (index + 1) * gpus / 4; ++gpu)
    xml += fmt::format(
        R"(<object type="PCIDev" pci_busid="{0}" pci_type="0302 [10de:2330] [0000:0000] a1">)"
        R"(<object type="OSDev" gp_index="{2}" name="nvml{1}" osdev_type="1"/></object>)",
        server_gpu_bus_id(gpu, gpus), gpu, 100 * (gpu + 1));
  return xml +
         fmt::format(
             R"(<object type="PCIDev" pci_busid="0000:{0:02x}:{2:02x}.0" pci_type="0200 [15b3:1021] [0000:0000] 00">)"
             R"(<object type="OSDev" name="eth{1}" osdev_type="2"/><object type="OSDev" name="mlx5_{1}" osdev_type="3"/></object></object>)",
             bus, index, gpus / 4);
}

std::string package(int index, int gpus) {
  return fmt::format(
      R"(<object type="Package" os_index="{0}" {1}><object type="NUMANode" os_index="{0}" {1} local_memory="1073741824"/>)"
      R"(<object type="PU" os_index="{0}" {1}/><object type="Bridge" bridge_type="0-1" depth="0" bridge_pci="0000:[{2:02x}-{3:02x}]">{4}{5}</object></object>)",
      index, sets(1 << index), index * 0x40, index * 0x40 + 0x3f, pci_switch(2 * index, gpus),
      pci_switch(2 * index + 1, gpus));
}

}  // namespace

std::string server_gpu_bus_id(int gpu, int gpus) {
  return fmt::format("0000:{:02x}:{:02x}.0", 0x10 + 0x20 * (gpu / (gpus / 4)), gpu % (gpus / 4));
}

std::string describe_server(int gpus) {
  return fmt::format(
      R"(<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
<object type="Machine" os_index="0" {} allowed_cpuset="0x3" allowed_nodeset="0x3">{}{}</object>
</topology>
)",
      sets(3), package(0, gpus), package(1, gpus));
}

Topology eight_gpu_server(bool nvlink_pairs) {
  const TemporaryDirectory directory;
  const std::string path = directory.path() / "server.xml";
  std::string xml = describe_server(8);
  std::string values;
  for (int entry = 0; entry < 64; ++entry) values += entry / 8 + entry % 8 == 7 ? "50000 " : "0 ";
  if (nvlink_pairs) {
    xml.insert(
        xml.find("</topology>"),
        fmt::format(
            R"(<distances2 type="OSDev" nbobjs="8" kind="9" name="NVLinkBandwidth" indexing="gp">)"
            R"(<indexes length="32">100 200 300 400 500 600 700 800 </indexes>)"
            R"(<u64values length="{}">{}</u64values></distances2>)",
            values.size(), values));
  }
  std::ofstream(path) << xml;
  return Topology::from_file(path);
}

}  // namespace tutti::test
