#pragma once

// A client of the key-value space that Hydra and `srun --mpi=pmi2` serve on PMI_FD or
// PMI_PORT.

#include "transport/rendezvous/blocking_client.h"

namespace tutti {

// Speaks the PMI-1 wire protocol: lines of "cmd=put key=k value=v".
class PmiClient {
 public:
  explicit PmiClient(Descriptor socket)
      : launcher_(std::move(socket), "the launcher's PMI server") {}

  // Comes first on a connection to PMI_PORT. `id` is PMI_ID. Returns the size of the job.
  int identify(int id, const Countdown& deadline);
  // Opens the session, unless another client of the same connection has.
  void init(const Countdown& deadline);
  // The name of the job's key-value space.
  const std::string& kvs_name(const Countdown& deadline);

  // Other ranks can get the value after the next barrier. A key may be put only once.
  void put(const std::string& key, const std::string& value, const Countdown& deadline);
  std::string get(const std::string& key, const Countdown& deadline);
  void barrier(const Countdown& deadline);
  // The launcher fails the job if a client exits without this, and serves no request after it.
  void finalize();

 private:
  // Sends one command, and returns the value of `field` in the reply.
  std::string request(const std::string& command, std::string_view field,
                      const Countdown& deadline);

  BlockingClient launcher_;
  std::string kvs_name_;
};

}  // namespace tutti
