#pragma once

#include <memory>
#include <vector>

#include <tutti/transport.h>

#include "transport/shm/shm_transport.h"

namespace tutti {

// One stream to each peer: by shared memory on this host, and by `remote` beyond it.
class Mesh {
 public:
  Mesh(const Lines& lines, std::vector<bool> on_this_host, std::unique_ptr<Transport> remote)
      : shm_(lines, std::move(on_this_host)), remote_(std::move(remote)) {}

  // From now on the user's transport carries all traffic to the peers that it reaches.
  void prefer(std::unique_ptr<Transport> own) { own_ = std::move(own); }
  const Transport* own() const { return own_.get(); }

  Transport& to(int peer) {
    if (own_ && own_->reaches(peer)) return *own_;
    return shm_.reaches(peer) ? shm_ : *remote_;
  }

 private:
  ShmTransport shm_;
  std::unique_ptr<Transport> remote_;
  std::unique_ptr<Transport> own_;
};

}  // namespace tutti
