#pragma once

namespace tutti {

// Held around calls to OpenSSL, which would otherwise free its state at exit() under our threads.
//
// Where tutti is loaded before the program first uses OpenSSL, it turns that clean-up off. Where it
// is loaded later, the clean-up waits for the uses under way, and later ones throw `system`.
class OpenSslUse {
 public:
  OpenSslUse();
  OpenSslUse(const OpenSslUse&) = delete;
  OpenSslUse& operator=(const OpenSslUse&) = delete;
  ~OpenSslUse();
};

}  // namespace tutti
