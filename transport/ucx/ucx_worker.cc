#include "transport/ucx/ucx_worker.h"

#include <poll.h>

namespace tutti {

UcxWorker::UcxWorker(const UcxConfig& config, int rail) : context_(ucx_context(config, rail)) {
  // UCX would look for a free port for ever. This throws if there is none.
  if (!config.is_rdma && config.ports.first != 0)
    listen_within(Address::resolve("0.0.0.0", 0)[0], config.ports);

  make_room_for_ucx();
  const BlockedSignals blocked;  // UCX may start a thread.
  ucp_worker_params_t params{};
  params.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_FLAGS;
  params.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  params.flags = UCP_WORKER_FLAG_IGNORE_REQUEST_LEAK;  // A half-received message never completes.
  ucp_worker_h worker = nullptr;
  ucx_.check(ucx_.ucp_worker_create(context_, &params, &worker), "make a worker");
  worker_.reset(worker);
  if (config.rails[rail].has_events)
    ucx_.check(ucx_.ucp_worker_get_efd(worker, &event_descriptor_), "wait for events");
  ucp_address_t* address = nullptr;
  size_t length = 0;
  ucx_.check(ucx_.ucp_worker_get_address(worker, &address, &length), "tell its address");
  address_.assign(reinterpret_cast<const char*>(address), length);
  ucx_.ucp_worker_release_address(worker, address);
}

UcxWorker::~UcxWorker() {
  // UCX would warn of each unread message, and of each clean-up that it has deferred.
  do {
    progress();
  } while (discard(0, 0));
}

bool UcxWorker::progress() {
  if (ucx_.ucp_worker_progress(get()) == 0) return false;
  while (ucx_.ucp_worker_progress(get()) != 0) {
  }
  // This may have consumed the event that a thread is about to sleep on.
  if (std::exchange(is_armed_, false)) ucx_.ucp_worker_signal(get());
  return true;
}

Transport::Wakeup UcxWorker::arm() {
  is_armed_ = false;
  // The first try may only clear old events.
  for (int tries = 0; tries < 2 && !is_armed_; ++tries) {
    progress();
    is_armed_ = event_descriptor_ >= 0 && ucx_.ucp_worker_arm(get()) == UCS_OK;
  }
  return {is_armed_ ? event_descriptor_ : -1, POLLIN};
}

bool UcxWorker::discard(ucp_tag_t tag, ucp_tag_t mask) {
  ucp_tag_recv_info_t info{};
  ucp_tag_message_h message = ucx_.ucp_tag_probe_nb(get(), tag, mask, 1, &info);
  if (message == nullptr) return false;
  UcxRequest().reset(ucx_.ucp_tag_msg_recv_nbx(get(), nullptr, 0, message, &kNoUcxParams));
  return true;
}

}  // namespace tutti
