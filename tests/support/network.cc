#include "tests/support/network.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>

#include "core/error.h"
#include "tests/support/ranks.h"

namespace tutti::test {
namespace {

Descriptor this_namespace() {
  return Descriptor(checked(open("/proc/self/ns/net", O_RDONLY), "open a namespace"));
}

void become_root() {
  const uid_t user = geteuid();
  const gid_t group = getegid();
  if (unshare(CLONE_NEWNET) == 0) return;
  checked(unshare(CLONE_NEWUSER | CLONE_NEWNET), "make a namespace");
  std::ofstream("/proc/self/setgroups") << "deny";
  std::ofstream("/proc/self/uid_map") << "0 " << user << " 1";
  std::ofstream("/proc/self/gid_map") << "0 " << group << " 1";
}

void run_in(const Descriptor& network_namespace, const std::string& commands) {
  const Descriptor home = this_namespace();
  checked(setns(network_namespace.get(), CLONE_NEWNET), "enter a namespace");
  shell(commands);
  checked(setns(home.get(), CLONE_NEWNET), "enter a namespace");
}

}  // namespace

void shell(const std::string& commands) {
  const std::string script = "set -e; PATH=$PATH:/usr/sbin:/sbin; " + commands;
  // NOLINTNEXTLINE(concurrency-mt-unsafe,cert-env33-c)
  if (std::system(script.c_str()) != 0) fail(ErrorCode::system, "this failed: {}", commands);
}

void reset_connections() {
  for (int number = 3; number < 1024; ++number) {
    std::array<sockaddr_un, 2> ends{};
    std::array<socklen_t, 2> lengths{sizeof ends[0], sizeof ends[1]};
    if (getsockname(number, reinterpret_cast<sockaddr*>(&ends[0]), &lengths[0]) < 0 ||
        getpeername(number, reinterpret_cast<sockaddr*>(&ends[1]), &lengths[1]) < 0)
      continue;
    const auto is_ours = [](const sockaddr_un& end) {
      return std::strncmp(end.sun_path + 1, "tutti-", 6) == 0;
    };
    // Connecting a TCP socket to AF_UNSPEC sends a reset. A raw system call, since ThreadSanitizer
    // would take libc's connect for a new socket.
    const sockaddr nowhere{AF_UNSPEC, {}};
    if (ends[0].sun_family != AF_UNIX)
      syscall(SYS_connect, number, &nowhere, sizeof nowhere);
    else if (is_ours(ends[0]) || is_ours(ends[1]))
      shutdown(number, SHUT_RDWR);
  }
}

Network::Network(int hosts, int nics, bool addressed) : nics_(nics) {
  become_root();
  switches_ = this_namespace();
  for (int nic = 0; nic < nics; ++nic)
    shell(
        fmt::format("ip link add switch{0} up type bridge forward_delay 0 mcast_snooping 0", nic));
  for (int host = 0; host < hosts; ++host) {
    checked(unshare(CLONE_NEWNET), "make a namespace");
    hosts_.push_back(this_namespace());
    std::string inside = "ip link set lo up";
    std::string outside = "true";
    for (int nic = 0; nic < nics; ++nic) {
      inside += fmt::format(
          "; ip link add eth{0} type veth peer name port{1}-{0} netns /proc/self/fd/{2}"
          "; ip link set eth{0} up",
          nic, host, switches_.get());
      if (addressed)
        inside += fmt::format("; ip address add 10.{0}.0.{1}/24 dev eth{0}", nic, host + 1);
      outside += fmt::format("; ip link set port{1}-{0} master switch{0} up", nic, host);
    }
    shell(inside);
    checked(setns(switches_.get(), CLONE_NEWNET), "enter a namespace");
    shell(outside);
    // The kernel takes a moment to bring the link up.
    for (int nic = 0; nic < nics; ++nic) {
      run(host, fmt::format("for i in $(seq 300); do ip -o link show eth{} | grep -q 'state UP' && "
                            "break; sleep 0.01; done",
                            nic));
    }
  }
}

void Network::enter(int host) const {
  checked(setns(hosts_[host].get(), CLONE_NEWNET), "enter a namespace");
  checked(unshare(CLONE_NEWNS | CLONE_NEWUTS), "make a namespace");
  checked(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), "keep mounts private");
}

void Network::run(int host, const std::string& commands) const { run_in(hosts_[host], commands); }

void Network::unplug(int host, int nic) const {
  run_in(switches_, fmt::format("ip link set port{}-{} nomaster", host, nic));
}

void Network::plug(int host, int nic, int switch_number) const {
  run_in(switches_, fmt::format("ip link set port{}-{} master switch{}", host, nic, switch_number));
}

void Network::flatten() const {
  for (int host = 0; host < std::ssize(hosts_); ++host) {
    for (int nic = 0; nic < nics_; ++nic) {
      plug(host, nic, 0);
      run(host, fmt::format("ip address flush dev eth{0}; ip address add 10.0.{0}.{1}/16 dev eth{0}"
                            "; ip address add fe80::{0}:{1}/64 dev eth{0} nodad",
                            nic, host + 1));
    }
  }
}

void Network::on_each_host(const std::function<void(int)>& body) const {
  in_processes(static_cast<int>(hosts_.size()), [&](int host) {
    enter(host);
    body(host);
  });
}

NicBytes nic_bytes(int nic) {
  std::ifstream table("/proc/self/net/dev");
  for (std::string line, name; std::getline(table, line);) {
    std::istringstream fields(line);
    if (!(fields >> name) || name != fmt::format("eth{}:", nic)) continue;
    std::array<double, 9> counters{};  // Eight are about receiving.
    for (double& counter : counters) fields >> counter;
    return {counters.front(), counters.back()};
  }
  fail(ErrorCode::system, "there is no eth{}", nic);
}

double bytes_sent(int nic) {
  const std::string command =
      fmt::format("ss -tinH src 10.{}.0.0/24 | grep -oE 'bytes_(sent|retrans):[0-9]+'", nic);
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(cert-env33-c)
  if (pipe == nullptr) fail(ErrorCode::system, "this failed: {}", command);
  double bytes = 0;
  for (std::array<char, 64> line{}; fgets(line.data(), line.size(), pipe) != nullptr;) {
    const std::string counter = line.data();
    const double value = std::stod(counter.substr(counter.find(':') + 1));
    bytes += counter.starts_with("bytes_sent") ? value : -value;
  }
  pclose(pipe);
  return bytes;
}

bool has_namespaces() {
  static const bool allowed = holds_in_child([] {
    try {
      Network(1).enter(0);
      return true;
    } catch (const Error&) {
      return false;
    }
  });
  return allowed;
}

}  // namespace tutti::test
