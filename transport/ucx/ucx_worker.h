#pragma once

#include "transport/ucx/ucx_context.h"

namespace tutti {

// A UCX worker on one rail. One thread uses it at a time.
class UcxWorker {
 public:
  UcxWorker(const UcxConfig& config, int rail);
  // Destroys its queues and connections: afterwards neither UCX nor the NIC touches any buffer.
  ~UcxWorker();
  UcxWorker(const UcxWorker&) = delete;
  UcxWorker& operator=(const UcxWorker&) = delete;

  ucp_context_h context() const { return context_; }
  ucp_worker_h get() const { return worker_.get(); }
  const std::string& address() const { return address_; }

  // Returns whether anything happened.
  bool progress();
  Transport::Wakeup arm();
  // Drops one message that has arrived with no receive, and returns whether there was one.
  bool discard(ucp_tag_t tag, ucp_tag_t mask = ~ucp_tag_t{0});

 private:
  const Ucx& ucx_ = Ucx::get();
  ucp_context_h context_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker_h)> worker_{nullptr, ucx_.ucp_worker_destroy};
  std::string address_;
  int event_descriptor_ = -1;
  bool is_armed_ = false;
};

}  // namespace tutti
