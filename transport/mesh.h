#pragma once

#include <memory>
#include <string>
#include <vector>

#include <tutti/transport.h>

#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"

namespace tutti {

// A rank's transports, and which of them serves each peer.
class Mesh {
 public:
  // `cards` names the interfaces for TCP; all ranks have equally many.
  Mesh(const Lines& lines, std::vector<bool> on_this_host, const std::vector<std::string>& cards)
      : shm_(lines, std::move(on_this_host)) {
    tcp_.reserve(cards.size());
    for (const std::string& card : cards)
      tcp_.emplace_back(lines, static_cast<int>(tcp_.size()), card);
  }

  // From now on the user's transport carries all traffic to the peers that it reaches.
  void prefer(std::unique_ptr<Transport> own) { own_ = std::move(own); }

  Transport& to(int peer, int card = 0) {
    if (own_ && own_->reaches(peer)) return *own_;
    if (shm_.reaches(peer)) return shm_;
    return tcp_[card];
  }

  int card_count() const { return own_ || tcp_.empty() ? 1 : static_cast<int>(tcp_.size()); }

  // The PCI bus ID of each card. Empty where there is no device.
  std::vector<std::string> card_bus_ids() const {
    if (own_) return {own_->pci_bus_id()};
    std::vector<std::string> ids(card_count());
    for (size_t card = 0; card < tcp_.size(); ++card) ids[card] = tcp_[card].pci_bus_id();
    return ids;
  }

 private:
  ShmTransport shm_;
  std::vector<TcpTransport> tcp_;
  std::unique_ptr<Transport> own_;
};

}  // namespace tutti
