#pragma once

// A connection to one peer over UCX, and the byte stream on it.
//
// The two ranks exchange their UCX addresses and random receive tags over an out-of-band (OOB) TCP
// connection, which the job's key authenticates. That socket stays open, because its end shows that
// the peer is gone. Where the rails are TCP's NICs, it is dialled on its rail, so its keepalives
// show a dead link. If the dial falls back to another NIC, the rail does too.
//
// The stream carries headers and small messages. It copies them, since Transport may not keep the
// caller's memory. Credits bound how many of them wait at a receiver that is busy elsewhere.

#include <functional>
#include <optional>

#include "core/hash.h"
#include "transport/sockets/keepalive.h"
#include "transport/ucx/ucx_worker.h"

namespace tutti {

class UcxEndpoint {
 public:
  using WorkerOn = std::function<UcxWorker&(int rail)>;

  // `scope` and `config` must outlive this object. The dialling end's `rail` counts.
  UcxEndpoint(const ConnectionScope& scope, const UcxConfig& config, int peer, int rail)
      : scope_(scope),
        config_(config),
        peer_(peer),
        rail_(rail % static_cast<int>(config.rails.size())),
        pending_(scope.pending_connection(peer, config.shares_tcp_nics ? rail : 0)) {}

  // Advances the set-up without blocking.
  bool try_connect(const WorkerOn& worker_on);
  bool is_connected() const { return is_wired_up_; }
  bool is_open() const { return endpoint_ != nullptr; }
  // Whether the peer can have sent anything.
  bool has_sent_address() const { return worker_ != nullptr; }

  // The rest needs an open endpoint, and data needs a connection.

  UcxWorker& worker() const { return *worker_; }
  // As in Transport. The caller progresses the worker.
  size_t send(Transport::Bytes head, Transport::Bytes body);
  size_t receive(void* data, size_t size);

  // As in ZeroCopyTransport. `piece.bytes` must stay valid until the operation ends.
  ucs_status_ptr_t post(const Piece& piece);
  // Throws if the operation has failed.
  bool is_done(const UcxRequest& request) const;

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
  bool try_exchange_addresses(const WorkerOn& worker_on);
  bool try_open_socket();
  void send_address(const WorkerOn& worker_on);
  std::optional<std::string> poll_socket();
  void create_endpoint();
  void note_loss(ucs_status_t status = UCS_OK);
  [[noreturn]] void fail_lost() const;
  [[noreturn]] void fail_on_rail(ucs_status_t status) const;
  void start_receiving();

  const Ucx& ucx_ = Ucx::get();
  const ConnectionScope& scope_;
  const UcxConfig& config_;
  int peer_;
  int rail_;
  PendingConnection pending_;
  FramedSocket oob_socket_;
  std::string oob_link_;  // Described at connect: a broken socket no longer knows its peer.
  bool is_oob_on_rail_ = false;
  SilenceWatch silence_watch_;
  UcxWorker* worker_ = nullptr;
  std::string peer_address_;
  ucp_ep_h endpoint_ = nullptr;
  ucp_tag_t own_tag_ = random_word();
  ucp_tag_t peer_tag_ = 0;
  UcxRequest control_request_;  // The hello, a flush or a close.
  bool has_peers_hello_ = false;
  bool is_wired_up_ = false;
  std::optional<Deadline> lost_at_;
  ucs_status_t why_lost_ = UCS_OK;  // Stays so if the OOB socket showed the loss first.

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
