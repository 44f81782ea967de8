#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <tutti/export.h>

namespace tutti {

/// Moves host bytes between ranks: one ordered, reliable stream in each direction of each pair.
/// Experimental until RDMA hardware has run it.
///
/// One thread calls it at a time, and no call waits for a peer. When `send` or `receive` takes
/// less than it was offered, the next call for that peer offers the rest, at the same address. A
/// collective that fails makes no such call, so a transport must leave the caller's memory alone
/// in between. A broken stream throws `Error` with `peer_lost`, after the bytes that did arrive
/// have been received.
class TUTTI_API Transport {
 public:
  struct Bytes {
    const void* data;
    std::size_t size;
  };
  /// A descriptor and the events to pass to poll(2). With -1 the caller naps and tries again.
  struct Wakeup {
    int descriptor = -1;
    short events = 0;
  };

  virtual ~Transport() = default;

  /// What other ranks need to find this one.
  virtual std::string address() { return {}; }
  /// Called once, before any traffic, with every rank's `address()`.
  virtual void connect(int /*rank*/, const std::vector<std::string>& /*addresses*/) {}
  /// Must be symmetric.
  virtual bool reaches(int peer) const = 0;
  /// The NIC that traffic leaves by, as "0000:3b:00.0". Empty if there is none.
  virtual std::string pci_bus_id() const { return {}; }

  /// Sends the start of `head` followed by `body`, and returns how many bytes that was.
  virtual std::size_t send(int peer, Bytes head, Bytes body) = 0;
  /// Returns how many bytes arrived, at most `size`.
  virtual std::size_t receive(int peer, void* data, std::size_t size) = 0;
  /// The caller is about to sleep until it can send to, or receive from, `peer`. It tries once
  /// more between this call and the sleep.
  virtual Wakeup arm(int /*peer*/, bool /*sending*/) { return {}; }
};

}  // namespace tutti
