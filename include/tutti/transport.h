#pragma once

// Transport: the interface for carrying tutti's traffic over a network of your own.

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
  /// A descriptor and the events to pass to poll(2). With -1 the caller sleeps briefly and retries.
  struct Wakeup {
    int descriptor = -1;
    short events = 0;
  };

  virtual ~Transport() = default;

  /// This rank's address: whatever other ranks need in order to connect to it.
  virtual std::string address() { return {}; }
  /// Called once, before any traffic, with every rank's `address()`.
  virtual void connect(int /*rank*/, const std::vector<std::string>& /*addresses*/) {}
  /// Whether this transport carries the traffic to `peer`. Both ranks must give the same answer.
  virtual bool reaches(int peer) const = 0;
  /// The PCI bus ID of the NIC that carries the traffic, as "0000:3b:00.0". Empty if there is none.
  virtual std::string pci_bus_id() const { return {}; }

  /// Sends as much of `head` followed by `body` as it can at once, and returns that number of
  /// bytes.
  virtual std::size_t send(int peer, Bytes head, Bytes body) = 0;
  /// Returns how many bytes arrived, at most `size`.
  virtual std::size_t receive(int peer, void* data, std::size_t size) = 0;
  /// Like `ucp_worker_arm`: the caller is about to sleep until it can send to, or receive from,
  /// `peer`. It retries once between this call and the sleep, so that no wake-up is lost.
  virtual Wakeup arm(int /*peer*/, bool /*sending*/) { return {}; }
};

}  // namespace tutti
