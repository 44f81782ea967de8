#pragma once

// Keeps OpenSSL from freeing its state at exit() while tutti's threads still use it.

namespace tutti {

// A scope guard, held around calls to OpenSSL.
//
// If tutti is loaded before the program first uses OpenSSL, it turns OpenSSL's exit handler off.
// Otherwise that handler waits for the guards that exist, and a later guard throws `system`.
class OpenSslUse {
 public:
  OpenSslUse();
  OpenSslUse(const OpenSslUse&) = delete;
  OpenSslUse& operator=(const OpenSslUse&) = delete;
  ~OpenSslUse();
};

}  // namespace tutti
