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
// the three kinds apart.
constexpr ucp_tag_t stream_tag(ucp_tag_t root) { return root << 2; }
constexpr ucp_tag_t credit_tag(ucp_tag_t root) { return root << 2 | 1; }
constexpr ucp_tag_t piece_tag(ucp_tag_t root, uint64_t key) { return mix(root, key) << 2 | 2; }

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

bool UcxEndpoint::try_connect(int own_rail, const WorkerOn& worker_on) {
  if (!oob_socket_.is_open()) {
    if (lost_at_) fail_broken_stream(0);
    oob_socket_ = FramedSocket(pending_.advance(), kMaxUcxAddressFrame);
    if (!oob_socket_.is_open()) return false;
    if (dials_) send_address(worker_on(own_rail), own_rail);
  }
  const auto frame = oob_socket_.flush() ? oob_socket_.receive() : std::nullopt;
  if (!oob_socket_.is_open()) {
    note_loss({});
    fail_broken_stream(0);
  }
  if (!frame) return false;

  const auto greeting = decode<UcxGreeting>(*frame);
  const int rail = static_cast<int>(greeting.rail % kMaxNics);
  if (!dials_) send_address(worker_on(rail), rail);
  peer_tag_ = greeting.tag;
  create_endpoint(greeting.address);
  return true;
}

void UcxEndpoint::send_address(UcxWorker& worker, int rail) {
  worker_ = &worker;
  oob_socket_.send(encode(UcxGreeting{static_cast<uint32_t>(rail), own_tag_, worker.address()}));
}

void UcxEndpoint::create_endpoint(const std::string& address) {
  ucp_ep_params_t params{};
  params.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER;
  params.address = reinterpret_cast<const ucp_address_t*>(address.data());
  params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  params.err_handler.arg = this;
  params.err_handler.cb = [](void* self, ucp_ep_h, ucs_status_t status) {
    static_cast<UcxEndpoint*>(self)->note_loss(Ucx::get().ucs_status_string(status));
  };
  // The peer may have died since it sent its address. The monitor finds the cause.
  if (const ucs_status_t status = ucx_.ucp_ep_create(worker_->get(), &params, &endpoint_)) {
    endpoint_ = nullptr;
    oob_socket_.close();
    note_loss({});
    fail(ErrorCode::peer_lost, "UCX cannot reach it: {}", ucx_.ucs_status_string(status));
  }
}

// Returns 0 until UCX has taken the message, and then its size. Meanwhile the caller keeps offering
// the same bytes.
size_t UcxEndpoint::send(Transport::Bytes head, Transport::Bytes body) {
  if (outgoing_bytes_ == 0) {
    send_request_.is_done();  // Throws if the previous send failed.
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
  if (consumed_bytes_ == incoming_bytes_ || !receive_request_.is_done()) return 0;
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

void UcxEndpoint::note_loss(std::string reason) {
  if (lost_at_) return;
  lost_at_ = Clock::now();
  why_lost_ = std::move(reason);
}

void UcxEndpoint::watch_peer() {
  oob_socket_.flush();
  oob_socket_.receive();
  if (!oob_socket_.is_open()) note_loss({});
}

void UcxEndpoint::throw_if_lost() const {
  if (!lost_at_ || Clock::now() < *lost_at_ + kUcxDrainTime) return;
  if (!oob_socket_.is_open()) fail_broken_stream(0);
  fail(ErrorCode::peer_lost, "UCX: {}", why_lost_);
}

void UcxEndpoint::start_flush() {
  if (!lost_at_) control_request_.reset(ucx_.ucp_ep_flush_nbx(endpoint_, &kNoUcxParams));
}

bool UcxEndpoint::is_flushing() {
  if (!control_request_.is_pending()) return false;
  watch_peer();
  return !lost_at_;
}

void UcxEndpoint::start_close() {
  ucp_request_param_t force{};
  force.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  force.flags = UCP_EP_CLOSE_FLAG_FORCE;
  control_request_.reset(ucx_.ucp_ep_close_nbx(std::exchange(endpoint_, nullptr), &force));
}

void UcxEndpoint::finish_close() {
  control_request_.reset();
  send_request_.reset();
  receive_request_.reset();
}

}  // namespace tutti
