#pragma once

#include <vector>

#include <tutti/transport.h>

#include "transport/switchboard.h"

namespace tutti {

// One connection per peer over one card, made when first needed.
class TcpTransport final : public Transport {
 public:
  TcpTransport(Lines lines, int card, std::string interface);

  bool reaches(int /*peer*/) const override { return true; }
  std::string pci_bus_id() const override;
  size_t send(int peer, Bytes head, Bytes body) override;
  size_t receive(int peer, void* data, size_t size) override;
  Wakeup arm(int peer, bool sending) override;

 private:
  bool is_linked(int peer);

  Lines lines_;
  int card_;
  std::string interface_;
  std::vector<Descriptor> sockets_;
};

}  // namespace tutti
