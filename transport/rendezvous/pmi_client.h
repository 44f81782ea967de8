#pragma once

#include "transport/rendezvous/blocking_client.h"

namespace tutti {

// A client of the PMI-1 wire protocol: lines of "cmd=put key=k value=v".
class PmiClient {
 public:
  PmiClient(Descriptor socket, const Countdown& deadline);

  // Others can get it after the next barrier. A key is put once.
  void put(const std::string& key, const std::string& value, const Countdown& deadline);
  std::string get(const std::string& key, const Countdown& deadline);
  void barrier(const Countdown& deadline);
  // The launcher fails a job whose client exits without this, and serves it no more afterwards.
  void finalize();

 private:
  // Returns the value of `field` in the answer.
  std::string ask(const std::string& request, std::string_view field, const Countdown& deadline);

  BlockingClient launcher_;
  std::string space_;
};

}  // namespace tutti
