#include "transport/ucx/ucx_endpoint.h"

#include <algorithm>
#include <cstring>

#include "core/wire.h"

namespace tutti {
namespace {

constexpr size_t kMaxUcxAddressFrame = 64 * kKiB;
// How long to keep waiting after a sign of the peer's end: its last messages may arrive later.
constexpr auto kUcxDrainTime = 200ms;

// The most that a sender has unread at its peer: as much as a ring in shared memory holds. An empty
// message with the credit tag returns half of it.
constexpr size_t kUcxStreamCredit = 1 * kMiB;
// Each message takes this much credit beyond its bytes, since each holds one of UCX's buffers.
constexpr size_t kUcxMessageCost = 128;

// A receiver's random tag for one peer is the root of all tags from it. The lowest two bits keep
// the four kinds apart.
constexpr ucp_tag_t stream_tag(ucp_tag_t root) { return root << 2; }
constexpr ucp_tag_t credit_tag(ucp_tag_t root) { return root << 2 | 1; }
constexpr ucp_tag_t piece_tag(ucp_tag_t root, uint64_t key) { return mix(root, key) << 2 | 2; }
constexpr ucp_tag_t hello_tag(ucp_tag_t root) { return root << 2 | 3; }

struct UcxGreeting {
  uint32_t rail = 0;
  ucp_tag_t tag = 0;
  std::string address;

  template <class Archive>
  void fields(Archive& archive) {
    archive(rail, tag, address);
  }
};

}  // namespace

// Left alone, UCX connects from both ends at once, and puts off its own handshake, the wireup,
// until the first large message. A failure in either can crash the process: when the two
// connections meet, or when a wireup request finds no endpoint that can reply at once.
//
// So the ends take turns. The dialler makes its endpoint and sends a hello, which shows that the
// endpoint works. Then the other end makes its own, and replies with a synchronous send, which
// starts the wireup.
bool UcxEndpoint::try_connect(const WorkerOn& worker_on) {
  if (peer_address_.empty() && !try_exchange_addresses(worker_on)) return false;
  has_peers_hello_ = has_peers_hello_ || worker_->discard(hello_tag(own_tag_));
  if (!is_open()) {
    watch_peer();
    if (lost_at_) fail_lost();
    if (!scope_.dials(peer_) && !has_peers_hello_) return false;
    create_endpoint();
    const auto send = scope_.dials(peer_) ? ucx_.ucp_tag_send_nbx : ucx_.ucp_tag_send_sync_nbx;
    control_request_.reset(send(endpoint_, nullptr, 0, hello_tag(peer_tag_), &kNoUcxParams));
  }
  is_wired_up_ = has_peers_hello_ && !control_request_.is_pending();
  if (!is_wired_up_) throw_if_lost();
  return is_wired_up_;
}

bool UcxEndpoint::try_exchange_addresses(const WorkerOn& worker_on) {
  if (lost_at_) fail_lost();
  if (!oob_socket_.is_open() && !try_open_socket()) return false;
  if (scope_.dials(peer_) && !has_sent_address()) send_address(worker_on);
  const auto frame = poll_socket();
  if (lost_at_) fail_lost();
  if (!frame) return false;

  auto greeting = decode<UcxGreeting>(*frame);
  if (!has_sent_address()) {
    if (!is_oob_on_rail_) rail_ = static_cast<int>(greeting.rail % config_.rails.size());
    send_address(worker_on);
  }
  peer_tag_ = greeting.tag;
  peer_address_ = std::move(greeting.address);
  return true;
}

bool UcxEndpoint::try_open_socket() {
  Connection connection = pending_.advance();
  if (!connection) return false;
  oob_link_ = scope_.describe_link(peer_, connection);
  if (config_.shares_tcp_nics) {
    const std::optional<int> nic = scope_.connection_manager->nic_of(connection);
    is_oob_on_rail_ = nic.has_value();
    rail_ = nic.value_or(rail_);
  }
  oob_socket_ = FramedSocket(std::move(connection), kMaxUcxAddressFrame);
  return true;
}

void UcxEndpoint::send_address(const WorkerOn& worker_on) {
  worker_ = &worker_on(rail_);
  oob_socket_.send(encode(UcxGreeting{static_cast<uint32_t>(rail_), own_tag_, worker_->address()}));
}

// Returns the peer's next frame, and notes the end or the silence of the socket.
std::optional<std::string> UcxEndpoint::poll_socket() {
  oob_socket_.flush();
  std::optional<std::string> frame = oob_socket_.receive();
  if (oob_socket_.is_open())
    silence_watch_.check(oob_socket_.socket(), scope_.connection_manager->silence());
  if (!oob_socket_.is_open() || silence_watch_.is_silent()) note_loss();
  return frame;
}

void UcxEndpoint::create_endpoint() {
  make_room_for_ucx();
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(peer_address_.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* self, ucp_ep_h, ucs_status_t status) {
    static_cast<UcxEndpoint*>(self)->note_loss(status);
  };
  // The peer may have died since it sent its address. The monitor finds the cause.
  if (const ucs_status_t status = ucx_.ucp_ep_create(worker_->get(), &params, &endpoint_)) {
    endpoint_ = nullptr;
    oob_socket_.close();
    note_loss(status);
    fail_on_rail(status);
  }
}

// Returns 0 until UCX has taken the message, and then its size. Meanwhile the caller keeps offering
// the same bytes.
size_t UcxEndpoint::send(Transport::Bytes head, Transport::Bytes body) {
  if (outgoing_bytes_ == 0) {
    is_done(send_request_);  // Throws if the previous send failed.
    while (credit_used_ >= kUcxStreamCredit / 2 && worker_->discard(credit_tag(own_tag_)))
      credit_used_ -= kUcxStreamCredit / 2;
    if (credit_used_ >= kUcxStreamCredit || head.size + body.size == 0) return 0;
    outgoing_bytes_ = std::min(head.size + body.size, kMaxUcxEagerBytes);
    credit_used_ += outgoing_bytes_ + kUcxMessageCost;
    if (send_buffer_.size() < outgoing_bytes_) send_buffer_.resize(outgoing_bytes_);
    const size_t from_head = std::min(head.size, outgoing_bytes_);
    std::copy_n(static_cast<const char*>(body.data), outgoing_bytes_ - from_head,
                std::copy_n(static_cast<const char*>(head.data), from_head, send_buffer_.data()));
    ucp_request_param_t params{};
    params.op_attr_mask = UCP_OP_ATTR_FLAG_FAST_CMPL;  // Rather than wait for an acknowledgement.
    send_request_.reset(ucx_.ucp_tag_send_nbx(endpoint_, send_buffer_.data(), outgoing_bytes_,
                                              stream_tag(peer_tag_), &params));
  }
  // A failure is reported by the next send: the peer may have received this one, then closed.
  return send_request_.is_pending() ? 0 : std::exchange(outgoing_bytes_, 0);
}

size_t UcxEndpoint::receive(void* data, size_t size) {
  if (consumed_bytes_ == incoming_bytes_) start_receiving();
  if (consumed_bytes_ == incoming_bytes_ || !is_done(receive_request_)) return 0;
  size = std::min(size, incoming_bytes_ - consumed_bytes_);
  std::memcpy(data, receive_buffer_.data() + consumed_bytes_, size);
  consumed_bytes_ += size;
  return size;
}

void UcxEndpoint::start_receiving() {
  ucp_tag_recv_info_t info{};
  ucp_tag_message_h message =
      ucx_.ucp_tag_probe_nb(worker_->get(), stream_tag(own_tag_), ~ucp_tag_t{0}, 1, &info);
  if (message == nullptr) return;
  // A longer message fails its receive as truncated.
  incoming_bytes_ = std::min(info.length, kMaxUcxEagerBytes);
  consumed_bytes_ = 0;
  if (receive_buffer_.size() < incoming_bytes_) receive_buffer_.resize(incoming_bytes_);
  receive_request_.reset(ucx_.ucp_tag_msg_recv_nbx(worker_->get(), receive_buffer_.data(),
                                                   incoming_bytes_, message, &kNoUcxParams));
  credit_to_return_ += incoming_bytes_ + kUcxMessageCost;
  if (credit_to_return_ < kUcxStreamCredit / 2) return;
  credit_to_return_ -= kUcxStreamCredit / 2;
  UcxRequest().reset(
      ucx_.ucp_tag_send_nbx(endpoint_, nullptr, 0, credit_tag(peer_tag_), &kNoUcxParams));
}

ucs_status_ptr_t UcxEndpoint::post(const Piece& piece) {
  ucp_request_param_t params{};
  params.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE;
  params.memory_type = UCS_MEMORY_TYPE_HOST;
  Transport::Bytes buffer = piece.bytes;
  if (!piece.is_registered && buffer.size > 0) {
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_DATATYPE;
    params.datatype = copied_datatype();
    buffer = {&piece.bytes, 1};
  }
  if (piece.is_send) {
    return ucx_.ucp_tag_send_nbx(endpoint_, buffer.data, buffer.size,
                                 piece_tag(peer_tag_, piece.key), &params);
  }
  return ucx_.ucp_tag_recv_nbx(worker_->get(), const_cast<void*>(buffer.data), buffer.size,
                               piece_tag(own_tag_, piece.key), ~ucp_tag_t{0}, &params);
}

bool UcxEndpoint::is_done(const UcxRequest& request) const {
  const ucs_status_t status = request.status();
  if (status < 0) fail_on_rail(status);
  return status == UCS_OK;
}

void UcxEndpoint::note_loss(ucs_status_t status) {
  if (lost_at_) return;
  lost_at_ = Clock::now();
  why_lost_ = status;
}

void UcxEndpoint::watch_peer() { poll_socket(); }

void UcxEndpoint::throw_if_lost() const {
  if (lost_at_ && Clock::now() >= *lost_at_ + kUcxDrainTime) fail_lost();
}

void UcxEndpoint::fail_lost() const {
  if (silence_watch_.is_silent() || oob_socket_.ended_in_silence())
    fail_silent_link(oob_link_, scope_.connection_manager->silence());
  if (!oob_socket_.is_open()) fail_broken_stream(0);
  fail_on_rail(why_lost_);
}

// It names no rank: the monitors find out whether the peer has died.
void UcxEndpoint::fail_on_rail(ucs_status_t status) const {
  const std::string& device = config_.rails[rail_].device;
  const std::string rail = device.empty() ? "UCX_NET_DEVICES" : device;
  fail(status == UCS_ERR_NO_MEMORY ? ErrorCode::system : ErrorCode::peer_lost, "UCX on {}: {}",
       is_oob_on_rail_ ? oob_link_ : rail, ucx_.ucs_status_string(status));
}

void UcxEndpoint::start_flush() {
  if (is_wired_up_ && !lost_at_)
    control_request_.reset(ucx_.ucp_ep_flush_nbx(endpoint_, &kNoUcxParams));
}

bool UcxEndpoint::is_flushing() {
  if (!is_wired_up_ || !control_request_.is_pending()) return false;
  watch_peer();
  return !lost_at_;
}

void UcxEndpoint::start_close() {
  // The peer's wireup request may be on its way, and must find this endpoint. Its worker ends it.
  if (scope_.dials(peer_) && !is_wired_up_) return control_request_.reset();
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  control_request_.reset(ucx_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &force));
}

void UcxEndpoint::finish_close() {
  endpoint_ = nullptr;
  control_request_.reset();
  send_request_.reset();
  receive_request_.reset();
}

}  // namespace tutti
