#pragma once

// Room for the socket that a rendezvous server holds to each rank.

#include <sys/resource.h>

namespace tutti {

// Raises the soft limit on descriptors as far as `sockets` more need and the hard limit allows, and
// puts it back afterwards: programs that use select(2) rely on the usual 1,024.
class DescriptorAllowance {
 public:
  explicit DescriptorAllowance(int sockets);
  DescriptorAllowance(const DescriptorAllowance&) = delete;
  DescriptorAllowance& operator=(const DescriptorAllowance&) = delete;
  ~DescriptorAllowance();

 private:
  rlim_t added_ = 0;
};

}  // namespace tutti
