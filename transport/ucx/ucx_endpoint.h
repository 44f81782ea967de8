#pragma once

// A connection to one peer over UCX, and the byte stream on it.
//
// The two ranks exchange their UCX addresses and random receive tags over an out-of-band (OOB) TCP
// connection, which the job's key authenticates. That socket stays open, because its end shows that
// the peer is gone.
//
// The stream carries headers and small messages. It copies them, since Transport may not keep the
// caller's memory. Credits bound how many of them wait at a receiver that is busy elsewhere.

#include <functional>
#include <optional>

#include "core/hash.h"
#include "transport/ucx/ucx_worker.h"

namespace tutti {

class UcxEndpoint {
 public:
  using WorkerOn = std::function<UcxWorker&(int rail)>;

  UcxEndpoint(const ConnectionScope& scope, int peer)
      : pending_(scope.pending_connection(peer, 0)), dials_(scope.dials(peer)) {}

  // Advances the set-up without blocking. The dialling end chooses the rail.
  bool try_connect(int own_rail, const WorkerOn& worker_on);
  bool is_connected() const { return endpoint_ != nullptr; }
  // Whether the peer can have sent anything.
  bool has_sent_address() const { return worker_ != nullptr; }

  // The rest needs a connection.

  UcxWorker& worker() const { return *worker_; }
  // As in Transport. The caller progresses the worker.
  size_t send(Transport::Bytes head, Transport::Bytes body);
  size_t receive(void* data, size_t size);

  // As in ZeroCopyTransport. `piece.bytes` must stay valid until the operation ends.
  ucs_status_ptr_t post(const Piece& piece);

  // Looks at the OOB socket, which costs a system call.
  void watch_peer();
  // For a caller that found nothing new. Throws `peer_lost` once nothing more can come.
  void throw_if_lost() const;

  // Starts to wait for all that was sent to arrive.
  void start_flush();
  bool is_flushing();
  // Ends the connection's operations at once, without the peer's help.
  void start_close();
  bool is_closing() const { return control_request_.is_pending(); }
  // Lets go of UCX's requests, so that the worker can be destroyed.
  void finish_close();

 private:
  void send_address(UcxWorker& worker, int rail);
  void create_endpoint(const std::string& address);
  void note_loss(std::string reason);
  void start_receiving();

  const Ucx& ucx_ = Ucx::get();
  PendingConnection pending_;
  bool dials_;
  FramedSocket oob_socket_;
  UcxWorker* worker_ = nullptr;
  ucp_ep_h endpoint_ = nullptr;
  ucp_tag_t own_tag_ = random_word();
  ucp_tag_t peer_tag_ = 0;
  UcxRequest control_request_;  // A flush or a close.
  std::optional<Deadline> lost_at_;
  std::string why_lost_;

  std::vector<char> send_buffer_;
  UcxRequest send_request_;
  size_t outgoing_bytes_ = 0;  // The size of the message that UCX has yet to take, or 0.
  size_t credit_used_ = 0;

  std::vector<char> receive_buffer_;
  UcxRequest receive_request_;
  size_t incoming_bytes_ = 0;  // The size of the current message.
  size_t consumed_bytes_ = 0;  // How much of it the caller has read.
  size_t credit_to_return_ = 0;
};

}  // namespace tutti
