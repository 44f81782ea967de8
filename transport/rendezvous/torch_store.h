#pragma once

// Lets ranks under torchrun use its TCPStore as their rendezvous, without linking PyTorch.

#include <tutti/store.h>

#include "transport/rendezvous/blocking_client.h"

namespace tutti {

// A client of the store that torchrun's agent serves at MASTER_PORT, in PyTorch 2.2 and later.
class TorchStore final : public Store {
 public:
  TorchStore(Descriptor socket, const Countdown& deadline);
  static std::shared_ptr<Store> connect(const BootstrapArgs& bootstrap, const std::string& host,
                                        int port);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  BlockingClient agent_;
  Countdown deadline_;
};

}  // namespace tutti
