#pragma once

// Loads libucp at run time, so that tutti also runs where UCX is not installed.

#include <ucp/api/ucp.h>

#include "core/fork.h"
#include "core/shared_library.h"
#include "core/threads.h"

namespace tutti {

// UCX's entry points.
class Ucx {
  SharedLibrary library{"libucp.so.0",  // NOLINT(readability-identifier-naming)
                        "the ucx transport", TUTTI_UCX_LIBDIR};

 public:
  TUTTI_IMPORT(ucs_status_string);
  TUTTI_IMPORT(ucp_get_version);
  TUTTI_IMPORT(ucp_config_read);
  TUTTI_IMPORT(ucp_config_modify);
  TUTTI_IMPORT(ucp_config_release);
  TUTTI_IMPORT(ucp_init_version);
  TUTTI_IMPORT(ucp_cleanup);
  TUTTI_IMPORT(ucp_context_print_info);
  TUTTI_IMPORT(ucp_mem_map);
  TUTTI_IMPORT(ucp_mem_unmap);
  TUTTI_IMPORT(ucp_dt_create_generic);
  TUTTI_IMPORT(ucp_worker_create);
  TUTTI_IMPORT(ucp_worker_destroy);
  TUTTI_IMPORT(ucp_worker_get_address);
  TUTTI_IMPORT(ucp_worker_release_address);
  TUTTI_IMPORT(ucp_worker_get_efd);
  TUTTI_IMPORT(ucp_worker_arm);
  TUTTI_IMPORT(ucp_worker_signal);
  TUTTI_IMPORT(ucp_worker_progress);
  TUTTI_IMPORT(ucp_ep_create);
  TUTTI_IMPORT(ucp_ep_close_nbx);
  TUTTI_IMPORT(ucp_ep_flush_nbx);
  TUTTI_IMPORT(ucp_tag_send_nbx);
  TUTTI_IMPORT(ucp_tag_send_sync_nbx);
  TUTTI_IMPORT(ucp_tag_recv_nbx);
  TUTTI_IMPORT(ucp_tag_probe_nb);
  TUTTI_IMPORT(ucp_tag_msg_recv_nbx);
  TUTTI_IMPORT(ucp_request_check_status);
  TUTTI_IMPORT(ucp_request_cancel);
  TUTTI_IMPORT(ucp_request_free);

  static const Ucx& get() {
    // As it loads, UCX installs handlers for SIGHUP and for crashes, and a stack for them.
    static const Ucx instance = [] {
      const KeptSignalHandlers handlers;
      const BlockedSignals blocked;
      stack_t signal_stack{};
      sigaltstack(nullptr, &signal_stack);
      Ucx loaded;
      sigaltstack(&signal_stack, nullptr);
      return loaded;
    }();
    return instance;
  }

  void check(ucs_status_t status, std::string_view action) const {
    if (status != UCS_OK)
      fail(ErrorCode::system, "UCX cannot {}: {}", action, ucs_status_string(status));
  }

  // A forked child lacks UCX's thread, and shares its parent's devices.
  bool is_inherited() const { return fork_guard_.is_inherited(); }

 private:
  Ucx() = default;

  ForkGuard fork_guard_;
};

inline constexpr ucp_request_param_t kNoUcxParams{};

// Owns the handle of a non-blocking UCX operation. It must be reset before its worker is destroyed.
class UcxRequest {
 public:
  UcxRequest() = default;
  UcxRequest(const UcxRequest&) = delete;
  UcxRequest& operator=(const UcxRequest&) = delete;
  ~UcxRequest() { reset(); }

  // Takes the result of a `ucp_*_nbx` call. An unfinished previous operation goes on unwatched.
  void reset(ucs_status_ptr_t handle = nullptr) {
    if (UCS_PTR_IS_PTR(handle_)) Ucx::get().ucp_request_free(handle_);
    handle_ = handle;
  }
  ucs_status_t status() const {
    return UCS_PTR_IS_PTR(handle_) ? Ucx::get().ucp_request_check_status(handle_)
                                   : UCS_PTR_STATUS(handle_);
  }
  bool is_pending() const { return status() == UCS_INPROGRESS; }
  // Ends a receive that no message has matched. It does nothing to other operations.
  void cancel(ucp_worker_h worker) {
    if (is_pending()) Ucx::get().ucp_request_cancel(worker, handle_);
  }

 private:
  ucs_status_ptr_t handle_ = nullptr;
};

}  // namespace tutti
